"""A real Ray cluster of two hosts that share no disk."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import jobs
import pytest
from hosts import two_hosts, wait_until
from jobs import column, rows, verdict

import probe

HEAD = "10.77.0.1:6379"
# Ray would otherwise take about a minute to give up on a node.
IMPATIENT = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
PRELUDE = """
import json, os, pathlib, signal, socket, time
import probe
from jobs import batch, loop, rank, seeded
from torch.nn.parallel import DistributedDataParallel as DDP

def launch(train, name, **options):
    return probe.ray.launch(train, 4, output=os.path.expanduser(f"~/{name}"), resources_per_rank={"slot": 1}, **options)
"""
CONNECTED = f"address={HEAD!r}, runtime_env={{'working_dir': 'code', 'env_vars': {{'WORD': 'given'}}}}"
UPDATES = """
SELECT rank, max(step), count(DISTINCT step), count(*) = count(DISTINCT seq)
FROM records WHERE role = 'updated' GROUP BY rank ORDER BY rank
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as (head, worker):
        (head.disk / "code").mkdir()
        shutil.copy(jobs.__file__, head.disk / "code")
        start(head, "--head", "--port=6379", "--temp-dir=/var/tmp/ray")
        start(worker, f"--address={HEAD}")
        yield head, worker


def start(host, *options):
    common = ["--num-cpus=1", '--resources={"slot": 2}', "--object-store-memory=100000000", "--disable-usage-stats"]
    with (host.disk / "ray.log").open("w") as log:
        command = ["ray", "start", f"--node-ip-address={host.address}", *common, *options]
        assert host.start(*command, environment=IMPATIENT, stdout=log).wait() == 0, Path(log.name).read_text()


def script(head, body):
    (head.disk / "code/driver.py").write_text(PRELUDE + textwrap.dedent(body))
    return sys.executable, "code/driver.py"


def test_ranks_are_numbered_by_host_and_all_files_come_home(hosts):
    head, worker = hosts
    body = f"""
    def train():
        from probe.storage import journal
        journal.SEGMENT_BYTES = 15_000
        print("on", socket.gethostname())
        loop(DDP(seeded()), 12, data=lambda step: batch(step) / ((rank(), step) != (3, 9)))
        names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "WORD")
        return " ".join([socket.gethostname(), *map(os.environ.get, names)])

    run = launch(train, "first", save="fc2.bias", {CONNECTED})
    assert run.findings == probe.open(run.path).findings
    print("results", json.dumps(run.results))
    """
    output = head.run(*script(head, body))
    assert json.loads(output.partition("results ")[2].splitlines()[0]) == [
        f"host{rank // 2} {rank} {rank % 2} 2 {rank // 2} 10.77.0.1 given" for rank in range(4)
    ]
    run = probe.open(head.disk / "first")
    assert verdict(run) == ("overflow", 9, [3]) and len(run.findings) == 1 and "[rank 3] on host1" in output
    assert rows(run, UPDATES) == [(rank, 11, 12, True) for rank in range(4)]
    assert run.tensor("fc2.bias", rank=3, step=1).shape == (4,)
    assert not list(run.path.glob("journal/**/*.journal")) and not (worker.disk / "first").exists()
    assert not [path for path in (worker.disk / ".cache/probe").rglob("*") if path.is_file()]


def test_a_submitted_job_whose_far_rank_is_killed(hosts):
    head, _ = hosts
    body = """
    def train():
        loop(DDP(seeded()), 9, before=lambda step: (rank(), step) == (2, 5) and os.kill(os.getpid(), signal.SIGKILL))

    try:
        launch(train, "submitted")
    except probe.LaunchError as error:
        print(error)
    """
    script(head, body)
    submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir=code", "--"]
    assert "crash at step 5: rank 2 died" in head.run(*submit, sys.executable, "driver.py")
    run = probe.open(head.disk / "submitted")
    assert [finding.kind for finding in run.findings] == ["crash"] and rows(run, UPDATES)[2] == (2, 4, 5, True)


def test_a_script_that_a_host_lacks(hosts):
    head, _ = hosts
    (head.disk / "code/train.py").write_text(
        "import jobs\njobs.loop(jobs.nn.parallel.DistributedDataParallel(jobs.seeded()))"
    )
    command = ["probe", "run", "-n", "3", "--address", HEAD, "--resource", "slot=1"]
    assert "no error found in 3 ranks" in head.run(*command, "--working-dir", "code", "code/train.py")
    assert "use --working-dir" in head.start(*command, "code/train.py").communicate()[0]


def test_a_host_that_is_cut_off_is_named_and_what_it_sent_is_kept(hosts):
    head, worker = hosts
    body = f"""
    try:
        launch(lambda: loop(DDP(seeded()), 10**6, before=lambda step: time.sleep(0.05)), "cut", {CONNECTED})
    except probe.LaunchError as error:
        print(error)
    """
    driver, root = head.start(*script(head, body)), head.disk / "cut"
    last_step = "SELECT coalesce(max(step), 0) FROM records WHERE rank = 3"
    wait_until(lambda: (root / "journal").exists() and column(probe.open(root), last_step)[0] > 5)
    worker.link("down")
    output = driver.communicate(timeout=200)[0]
    assert "ranks 2-3 died (host host1 at 10.77.0.2 was lost)" in output, output
    run = probe.open(root)
    assert verdict(run)[::2] == ("crash", [2, 3]) and column(run, last_step)[0] > 5
    assert "may be only on host host1" in str(run)
    (spool,) = worker.disk.glob(".cache/probe/*/*/journal")
    shutil.copytree(spool, root / "journal", dirs_exist_ok=True)
    steps = [row[1] for row in rows(probe.open(root), UPDATES)]
    assert max(steps) - min(steps) <= 1
