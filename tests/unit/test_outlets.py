"""The webhook, TensorBoard and Prometheus, each against a real reader."""

import contextlib
import socket
import urllib.request

import pytest
import webhooks
from prometheus_client.parser import text_string_to_metric_families
from simulated_training import NAN, Training

import probe
from probe.live import webhook
from probe.live.outlets import Outlets
from probe.live.world_follower import WorldFollower
from probe.storage.reader.stored_run import StoredRun
from probe.storage.remote.stores import Folder
from probe.worker_hooks.config import Capture

FINDING = probe.Finding.create("mine", "error", "<!channel> & *all*", details=["more"], step=3, ranks=[1])


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_AFTER_S", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def outlets(**options):
    return contextlib.closing(Outlets(Capture.from_options(options), "runs/a"))


@pytest.fixture(scope="module")
def status():
    job = Training(2)
    for step in range(3):
        job.ranks[1].log(**{'re"ward': step})
        job.step({1: {"fc1.output": NAN}} if step == 2 else None)
    return WorldFollower("default", with_curves=True).look(StoredRun(Folder(job.write())))


def test_a_webhook_gets_the_whole_finding():
    with webhooks.server() as (url, bodies), outlets(webhook=url) as sending:
        sending.tell(FINDING)
        body = bodies.get(timeout=30)
    assert (body["run"], body["text"]) == ("runs/a", "error: <!channel> & *all*\n  more")
    assert (body["finding"]["kind"], body["finding"]["step"], body["finding"]["ranks"]) == ("mine", 3, [1])


def test_for_slack_a_findings_text_stays_text():
    with webhooks.server() as (url, bodies), outlets(webhook={"url": url, "format": "slack"}) as sending:
        sending.tell(FINDING)
        text = "error: &lt;!channel&gt; &amp; *all*\n  more\nrun: runs/a"
        assert bodies.get(timeout=30) == {"text": text, "mrkdwn": False}
    assert Capture.from_options({"webhook": "https://hooks.slack.com/services/x"}).webhook.is_for_slack


def test_a_webhook_that_fails_is_tried_again_and_its_url_is_never_told(capsys, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_S", 0.5)
    with webhooks.server(None, 500, 302) as (url, bodies), outlets(webhook=url) as sending:
        sending.tell(FINDING), sending.tell(FINDING)
        assert len([bodies.get(timeout=30) for _ in range(4)]) == 4
    assert capsys.readouterr().err == "probe: a finding has not reached the webhook: it answered 302\n"
    options = Capture.from_options({"webhook": url})
    assert "secret" not in repr(options) + options.model_dump_json()


def test_tensorboard_has_the_findings_beside_the_curves(tmp_path, status):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with outlets(tensorboard=tmp_path) as writing:
        writing.update(status)
        writing.tell(status.findings[0])
        events = EventAccumulator(str(tmp_path / "probe")).Reload()
    assert [(event.step, event.value) for event in events.Scalars('scalars/re"ward')] == [(0, 0), (1, 1), (2, 2)]
    assert [event.step for event in events.Scalars("loss")][:2] == [0, 1] and events.Scalars("gradient_norm")
    assert [event.step for event in events.Scalars("findings/overflow")] == [2]
    (text,) = events.Tensors("findings/text_summary")
    assert text.tensor_proto.string_val[0].startswith(b"    error: overflow at step 2")


@pytest.mark.parametrize("is_served", [True, False])
def test_prometheus_reads_the_state_of_the_job(tmp_path, status, is_served):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with outlets(prometheus=port if is_served else tmp_path / "job.prom") as offering:
        offering.update(status)
        if is_served:
            text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        else:
            text = (tmp_path / "job.prom").read_text()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(s.name, s.labels.get("severity") or s.labels.get("name")): s.value for s in samples}
    assert (
        values["probe_step", None],
        values["probe_findings", "error"],
        values["probe_value", 'scalars/re"ward'],
    ) == (3, 1, 2)
    assert {sample.labels["run"] for sample in samples} == {"runs/a"}


def test_an_outlet_that_fails_says_so_once_and_the_others_go_on(tmp_path, status, capsys):
    with outlets(prometheus=tmp_path / "missing/job.prom", tensorboard=tmp_path) as both:
        both.update(status), both.update(status)
    assert capsys.readouterr().err.count("the option prometheus has failed") == 1
    assert len(list(tmp_path.glob("probe/events.*"))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"webhook": "file:///etc/passwd"}, "begins with https://"),
        ({"webhook": {"url": "http://a", "formt": "slack"}}, "Did you mean 'format'"),
        ({"prometheus": "metrics.txt"}, "give a port, HOST:PORT, or a file"),
        ({"prometheus": 70000}, "65535"),
        ({"prometheus": True}, "give a port"),
        ({"tensorboard": "s3://bucket/logs"}, "a folder on this host"),
        ({"tensorboard": True}, "a folder on this host"),
        ({"hang_timeout": 0}, "greater than 0"),
        ({"hang_timeout": float("nan")}, "greater than 0"),
        ({"on_error": "stopp"}, "Did you mean 'stop'"),
        ({"on_error": "stop", "live": False}, "on_error has no effect with live=False"),
        ({"on_finding": print, "live": False}, "on_finding has no effect with live=False"),
        ({"on_finding": "print"}, "must be a function"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(probe.ProbeError, match=message), probe.attach(tmp_path / "run", **options):
        pass
    assert not (tmp_path / "run").exists()


def test_a_refused_webhook_is_not_shown():
    with pytest.raises(probe.ProbeError, match="begins with https") as error:
        Capture.from_options({"webhook": "hooks.slack.com/services/secret"})
    assert "secret" not in str(error.value)
