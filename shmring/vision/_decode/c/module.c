/* The module _native: it checks the arguments, and releases the GIL. _native.pyi describes it. */

#include <Python.h>

#include "native.h"

#define LONGEST_SIDE (1 << 24)

/* On success the caller must release `view`. */
static int get_image(PyObject *array, int flags, Py_buffer *view, Image *image) {
    if (PyObject_GetBuffer(array, view, flags | PyBUF_STRIDES) < 0)
        return -1;
    Py_ssize_t *shape = view->shape, *strides = view->strides;
    int valid = view->ndim == 3 && view->itemsize == 1 && (shape[2] == 3 || shape[2] == 4) &&
                shape[0] > 0 && shape[0] <= LONGEST_SIDE && shape[1] > 0 &&
                shape[1] <= LONGEST_SIDE && strides[2] == 1 &&
                (strides[1] == shape[2] || shape[1] == 1);
    if (!valid) {
        PyBuffer_Release(view);
        PyErr_SetString(PyExc_ValueError, "An image must be uint8, with contiguous rows.");
        return -1;
    }
    *image = (Image){view->buf, shape[1], shape[0], shape[2], strides[0]};
    return 0;
}

/* `memory` is None or a writable buffer. The caller must release `view`, even if that is empty. */
static int get_store(PyObject *memory, Py_buffer *view, Store **store) {
    if (memory == Py_None)
        return 0;
    if (PyObject_GetBuffer(memory, view, PyBUF_WRITABLE) < 0)
        return -1;
    *store = view->buf;
    size_t size = view->len;
    if (size >= sizeof(Store) && size <= UINT32_MAX && (uintptr_t)*store % _Alignof(Store) == 0 &&
        (*store)->size == size)
        return 0;
    PyErr_SetString(PyExc_ValueError, "This is no store of checkpoints.");
    return -1;
}

static PyObject *decode_jpeg(PyObject *module, PyObject *arguments) {
    Window window = {0};
    PyObject *file, *array, *memory = Py_None, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "SiiiO|O", &file, &window.shrink, &window.left, &window.top,
                          &array, &memory))
        return NULL;
    window.file = (Bytes){(const uint8_t *)PyBytes_AsString(file), PyBytes_Size(file)};
    int shrink = window.shrink;
    if (!(shrink == 1 || shrink == 2 || shrink == 4 || shrink == 8) || window.left < 0 ||
        window.top < 0)
        return PyErr_Format(PyExc_ValueError, "The scale or the window's corner is out of range.");
    Py_buffer target_view, store_view = {0};
    if (get_image(array, PyBUF_WRITABLE, &target_view, &window.target) < 0)
        return NULL;
    if (get_store(memory, &store_view, &window.store) == 0) {
        Report report;
        Py_BEGIN_ALLOW_THREADS
        report = decode_window(window);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("ssN", report.damage, report.warning,
                               PyBool_FromLong(report.by_libjpeg));
    }
    PyBuffer_Release(&store_view);
    PyBuffer_Release(&target_view);
    return result;
}

/* Two RGB images. On success the caller must `release` them. */
typedef struct {
    Py_buffer views[2];
    Image source, target;
} Images;

static void release(Images *images) {
    PyBuffer_Release(&images->views[0]);
    PyBuffer_Release(&images->views[1]);
}

static int get_images(PyObject *from, PyObject *to, Images *images) {
    if (get_image(from, 0, &images->views[0], &images->source) < 0)
        return -1;
    if (get_image(to, PyBUF_WRITABLE, &images->views[1], &images->target) < 0) {
        PyBuffer_Release(&images->views[0]);
        return -1;
    }
    if (images->source.channels == 3 && images->target.channels == 3)
        return 0;
    release(images);
    PyErr_SetString(PyExc_ValueError, "The images must be RGB.");
    return -1;
}

static PyObject *bicubic(PyObject *module, PyObject *arguments) {
    PyObject *from, *to;
    float box[4];
    Images images;
    if (!PyArg_ParseTuple(arguments, "O(ffff)O", &from, &box[0], &box[1], &box[2], &box[3], &to) ||
        get_images(from, to, &images) < 0)
        return NULL;
    int failed = 0, inside = 0 <= box[0] && box[0] < box[2] && box[2] <= images.source.width &&
                             0 <= box[1] && box[1] < box[3] && box[3] <= images.source.height;
    if (inside) {
        Py_BEGIN_ALLOW_THREADS
        failed = resize_bicubic(images.source, box, images.target);
        Py_END_ALLOW_THREADS
    }
    release(&images);
    if (!inside)
        return PyErr_Format(PyExc_ValueError, "The box must lie in the source.");
    return failed ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *bilinear(PyObject *module, PyObject *arguments) {
    PyObject *from, *to;
    int mirrored, failed;
    Images images;
    if (!PyArg_ParseTuple(arguments, "OpO", &from, &mirrored, &to) ||
        get_images(from, to, &images) < 0)
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    failed = resize_bilinear(images.source, mirrored, images.target);
    Py_END_ALLOW_THREADS
    release(&images);
    return PyBool_FromLong(!failed);
}

static PyMethodDef functions[] = {
    {"decode_jpeg", decode_jpeg, METH_VARARGS, NULL},
    {"resize_bicubic", bicubic, METH_VARARGS, NULL},
    {"resize_bilinear", bilinear, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
