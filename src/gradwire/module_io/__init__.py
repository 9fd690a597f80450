"""Put autograd nodes on a module's inputs and outputs, without changing what the model computes.

Rewriting, capturing and watching are thin layers on this package. Each of them:

1. subclasses `ModuleInterceptor`, which runs around every call of a module, decides what to do in
   it, and repeats that decision when a checkpoint recomputes the call;
2. subclasses `CallHandler`, which gets one call's input and output tensors, and replaces some of
   them with the results of `with_grad_hook`;
3. passes the handler to `EAGER.call` or `TRACED.call`, which finds those tensors in their
   containers, puts the replacements back, and keeps in-place ops right (see `inplace`).
"""
