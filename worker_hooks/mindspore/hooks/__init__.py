"""The hooks into MindSpore: cells, autograd, optimizers, operators, graphs and collectives."""
