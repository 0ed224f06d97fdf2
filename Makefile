# Each target sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
BIN := .venv/bin
RESULTS := bench/results
BUILD := pyproject.toml hatch_build.py $(wildcard shmring/vision/_decode/c/* licenses/*/*)

.PHONY: demo test test-light test-core test-rest test-survival test-frameworks test-servers \
	test-cuda test-builds test-protocol test-programs test-all list-changed-checks \
	wheel lint bench soak gpu

demo: .venv/demo.stamp
	$(BIN)/python examples/demo.py $(if $(value FOLDER),"$$DEMO_FOLDER")

# The name reaches the shell as a variable, so it stays text whatever it holds.
unexport FOLDER
demo: export DEMO_FOLDER := $(value FOLDER)

# pyproject.toml says what each marker stands for.
test: .venv/test.stamp
	$(MAKE) --jobs=2 test-light test-core

test-light test-core: test-%: .venv/test.stamp
	$(BIN)/python -m pytest -m $*

test-survival test-servers: test-%: .venv/dev.stamp
	$(BIN)/python -m pytest -m $*

test-rest test-frameworks: test-%: .venv/source.stamp
	$(BIN)/python -m pytest -m $*

# These three are slow. Each records the hash of its inputs when it passes, and CI runs it only if
# that hash has changed.
INPUTS_builds := $(BUILD) tests/test_wheel.py \
	$(addprefix tests/vision/decode/,compare.c jpegs.py test_builds.py)
INPUTS_protocol := $(wildcard shmring/_broadcast/*.py shmring/_os/*.py) \
	$(addprefix tests/broadcast/,ring.pml test_model.py test_gvisor.py)
INPUTS_programs := $(shell find examples shmring/torch shmring/_compat shmring/_engine \
	tests/torch/unchanged -name '*.py') $(shell grep -rl --include='*.py' mark.programs tests)
hash_inputs = cat $(sort $(INPUTS_$(1))) | sha256sum

test-programs: .venv/source.stamp
test-builds test-protocol test-programs: test-%: .venv/dev.stamp
	$(BIN)/python -m pytest -m $*
	$(call hash_inputs,$*) > .ci/$*.sha256

list-changed-checks:
	$(foreach name,programs builds protocol,\
		$(call hash_inputs,$(name)) | cmp -s - .ci/$(name).sha256 || echo test-$(name);)

test-all: test test-rest test-survival test-frameworks test-servers test-cuda \
	test-builds test-protocol test-programs

# Real torch over a stand-in for the CUDA runtime. It needs gcc, and is no GPU.
test-cuda: .venv/dev.stamp
	$(BIN)/python -m tests.stand_in

# A wheel that needs no compiler and no libjpeg. auditwheel checks that, and gives it its tag.
DIST ?= dist

wheel: .venv-wheel/wheel.stamp
	rm -rf build/wheel
	.venv-wheel/bin/python -m hatchling build -t wheel -d build/wheel
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" auditwheel repair -w "$(DIST)" build/wheel/*.whl

.venv-wheel/wheel.stamp: | .venv-wheel/made.stamp
	.venv-wheel/bin/python -m pip install auditwheel 'hatchling>=1.27' patchelf
	touch $@

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv-bench/bench.stamp .venv-bench-3.14/bench.stamp
	.venv-bench/bin/python bench/run.py
	.venv-bench/bin/python bench/pipeline.py --seconds 1 > $(RESULTS)/pipeline.txt
	.venv-bench/bin/python bench/consumer_calls.py > $(RESULTS)/consumer_calls.txt
	.venv-bench/bin/python bench/worker_start.py > $(RESULTS)/worker_start.txt
	.venv-bench/bin/python bench/data_start.py > $(RESULTS)/data_start.txt
	.venv-bench/bin/python bench/text_plans.py > $(RESULTS)/text_plans.txt
	.venv-bench/bin/python bench/stats_cost.py > $(RESULTS)/stats_cost.txt
	.venv-bench/bin/python bench/tune_grid.py > $(RESULTS)/tune_grid.txt

soak: .venv/dev.stamp
	$(BIN)/python bench/soak.py > $(RESULTS)/soak.txt

gpu:
	bash bench/gpu.sh

# The stamp comes last, so an environment that was left half made is made again.
%/made.stamp:
	$(PYTHON) -m venv --clear $*
	touch $@

.PRECIOUS: %/made.stamp

# A torch that is already in .venv stays. TORCH_INDEX fetches a build that suits another driver.
.venv/%.stamp: requirements-%.txt requirements-demo.txt requirements-test.txt $(BUILD) | .venv/made.stamp
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install torch --index-url "$$TORCH_INDEX")
	$(BIN)/python -m pip install -r $< -e .
	touch $@

.venv/source.stamp: requirements-source.txt .venv/dev.stamp
	$(BIN)/python -m pip install -r $<
	touch $@

# A peer that does not install shows as missing in the tables.
.venv-bench/bench.stamp: requirements-demo.txt bench/requirements.txt $(BUILD) | .venv-bench/made.stamp
	.venv-bench/bin/python -m pip install --quiet -r $< -e '.[plot]'
	while read -r peer; do .venv-bench/bin/python -m pip install --quiet "$$peer" || true; done \
		< bench/requirements.txt
	.venv-bench/bin/python -m pip install --quiet --no-build-isolation --no-deps ffcv || true
	touch $@

# DALI, Grain and TensorFlow lack wheels for Python 3.15, and have no source distribution.
.venv-bench-3.14/bench.stamp:
	-python3.14 -m venv --clear $(@D) && $(@D)/bin/python -m pip install --quiet \
		'nvidia-dali-cuda120>1' grain tensorflow-cpu tfrecord pyarrow \
		cloudpickle opencv-python-headless pillow threadpoolctl tqdm && touch $@
