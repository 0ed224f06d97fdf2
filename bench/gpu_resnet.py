"""ResNet-18 and ResNet-50, so that the training benchmark needs no torchvision."""

from torch import nn

CLASSES = 1000
# For each model: the blocks in each of its four stages, and whether they are bottlenecks.
MODELS = {"ResNet-18": ((2, 2, 2, 2), False), "ResNet-50": ((3, 4, 6, 3), True)}


def convolution(inputs, outputs, kernel, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class Block(nn.Module):
    """A few convolutions, whose result is added to the block's input."""

    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            self.body = nn.Sequential(
                convolution(inputs, width, 1),
                nn.ReLU(inplace=True),
                convolution(width, width, 3, stride),
                nn.ReLU(inplace=True),
                convolution(width, self.outputs, 1),
            )
        else:
            self.body = nn.Sequential(
                convolution(inputs, width, 3, stride),
                nn.ReLU(inplace=True),
                convolution(width, width, 3),
            )
        same_shape = stride == 1 and inputs == self.outputs
        self.shortcut = (
            nn.Identity() if same_shape else convolution(inputs, self.outputs, 1, stride)
        )

    def forward(self, images):
        return (self.body(images) + self.shortcut(images)).relu_()


def resnet(name, width=64):
    """`width` is the first stage's channels. The published models have 64."""
    depths, bottleneck = MODELS[name]
    layers = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]
    channels = width
    for stage, depth in enumerate(depths):
        for place in range(depth):
            stride = 2 if stage > 0 and place == 0 else 1
            layers.append(Block(channels, width * 2**stage, stride, bottleneck))
            channels = layers[-1].outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)]
    return nn.Sequential(*layers, *head)
