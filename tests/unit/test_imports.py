"""`make lint` checks the layers. This checks the modules inside each."""

import graphlib

import grimp


def test_no_module_is_part_of_a_cycle_even_for_types():
    graph = grimp.build_graph("probe", cache_dir=None)
    # The C extension is no module to grimp, so its package seems to import itself.
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("probe.storage.schema") < order.index("probe.worker_hooks.torch.adapter")
