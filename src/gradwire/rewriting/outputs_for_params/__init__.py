"""Give a layer's parameters another output gradient than its inputs get.

`interceptor` takes the first of three ways that applies:

| way | when | extra cost |
|---|---|---|
| `with_kernel` | a stock layer, outside routing | none |
| `two_backwards` | any layer, in eager mode and outside routing | a second backward of the layer |
| `two_forwards` | under routing or `torch.compile` | a second forward of the layer |
"""
