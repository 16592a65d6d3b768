"""Runs a script as the driver of a private Ray, which is up before the script imports anything.

Ray's own processes start without probe's variables, as on a cluster that was there before the job. So those reach the
actors only through the runtime environment.
"""

import os
import runpy
import sys

from probe.orchestrator.cluster import embedded

# More than the machine may have: actors reserve whole CPUs, and these jobs leave them idle.
LOGICAL_CPUS = 16

if __name__ == "__main__":
    variables = {name: os.environ.pop(name) for name in ("PROBE_OUTPUT", "PROBE_CONFIG") if name in os.environ}
    # Ray would start a worker for each CPU, and none of them has the runtime environment.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(sys.argv[0])
    with embedded(num_cpus=LOGICAL_CPUS, runtime_env={"env_vars": variables}):
        os.environ.update(variables)
        runpy.run_path(sys.argv[0], run_name="__main__")
