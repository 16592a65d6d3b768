"""The hooks into torch: modules, autograd, optimizers, operators and collectives."""
