"""The digest, through an SMTP server on loopback and a script in sendmail's place."""

import socket
import ssl
import subprocess
import time
from contextlib import contextmanager
from email import message_from_bytes, policy

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from feature_store.db.clusters import next_revision
from feature_store.db.digests import replace_sent_at
from feature_store.db.run_table import write_runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from job_submit.digest.mailing import Mailing
from tests.support.runs import START, run
from tests.support.waiting import needs

HOSTILE = "a\r\nBcc: x@localhost\n.\n=?utf-8?q?=0ABcc:_y@localhost?= {{ 7*7 }} \x1b[2J é"
BIG = {"requested_memory_mib": 65536.0, "peak_memory_mib": 4096.0, "elapsed_s": 36000, "time_limit_s": 172800}
RUNS = [
    run(1, user="ada", name="train_1", cpus=8, requested_cpus=8, cpu_time_s=36000, **BIG),
    run(2, user="ada", name="train_2", cpus=8, requested_cpus=8, cpu_time_s=36000, **BIG),
    run(3, user="ada", name="mixed", **BIG),
    run(4, user="ada", name="mixed", **BIG | {"killed_at_mib": 65536.0, "timed_out": True, "elapsed_s": 172800}),
    run(5, user="bo", name=HOSTILE, **BIG),
    run(6, user="thrifty"),
    run(7, user="unsampled", **BIG | {"peak_trusted": False}),
    run(8, user="svc-backup", **BIG),
    run(9, user="-oQ/tmp", **BIG),
    run(-1000, user="long-ago", **BIG),
]


def add_runs(site, runs):
    site.state.create()
    with Store(site.config.database_url).transaction() as connection:
        write_runs(connection, runs, "demo", next_revision(connection, "demo").revision)


def test_only_memory_that_a_smaller_request_would_free_counts(site):
    whole = {"partition": "main", "cpus": 64, "requested_cpus": 64}
    runs = [
        run(1, user="whole", **BIG | whole),
        run(2, user="exclusive", cpus=48, **BIG),
        run(3, user="lent", applied_memory_mib=4500.0, **BIG),
        run(4, user="half", **BIG | whole | {"cpus": 32, "requested_cpus": 32}),
        run(5, user="max_mem_per_cpu", partition="main", cpus=16, **BIG),
    ]
    add_runs(site.pretend_slurm(), runs)
    mailing = Mailing(site.config, Store(site.config.database_url), "demo", START)
    assert [due.user for due in mailing.due([], print)] == ["half", "max_mem_per_cpu"]


@pytest.fixture
def wasteful(site):
    site.configure(digest={"opt_out": ["svc-*"], "sendmail": "sendmail"})
    add_runs(site, RUNS)
    return site


class Inbox:
    def __init__(self):
        self.mails, self.unknown = {}, set()

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.unknown:
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        (recipient,) = envelope.rcpt_tos
        assert recipient not in self.mails
        self.mails[recipient] = message_from_bytes(envelope.content, policy=policy.default)
        return "250 OK"


@contextmanager
def relay(site, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    site.configure(digest={"smtp_host": "127.0.0.1", "smtp_port": port, "domain": "example.org"})
    controller = Controller(Inbox(), hostname="127.0.0.1", port=port, ready_timeout=60, **options)
    controller.start()
    try:
        yield controller.handler
    finally:
        controller.stop()


def mailing(site, now):
    return Mailing(site.config, Store(site.config.database_url), "demo", now)


def test_a_dry_run_needs_no_settings_and_gives_the_cost_and_the_lines(site, database_url):
    site.pretend_slurm().configure(database=database_url)
    add_runs(site, RUNS)
    result = site.run("digest", "--dry-run")
    assert [line[4:] for line in result.stdout.splitlines() if line.startswith("To: ")] == ["ada", "bo", "svc-backup"]
    assert "'-oQ/tmp' is not a mail address" in result.stderr
    train, mixed = result.stdout.split("From: ")[1].split("\n2. ")
    # Three runs left 60 GiB unused for ten hours, on nodes of 250 GiB.
    assert all(words in train for words in ("1,800 GiB-hours", "0.3 days", '"train_2"', "only 12% of their CPUs"))
    assert "\n#SBATCH --mem=5G\n#SBATCH --time=12:00:00\n" in train
    assert "#SBATCH" not in mixed
    assert "\x1b" not in result.stdout
    assert "within `digest.min_gib_hours`" in site.run("digest", "--dry-run", "-u", "thrifty").stderr


def test_smtp_gets_each_mail_once_with_names_as_text_and_a_refused_one_later(wasteful):
    wasteful.write("own.txt", "About {{ families[0].name }}\n\n{{ families[0].name }}\n")
    wasteful.configure(digest={"template": "own.txt", "sender": "HPC Research <hpc@example.org>"})
    with relay(wasteful) as inbox:
        inbox.unknown = {"ada@example.org"}
        assert "refused ada@example.org: 550" in wasteful.run("digest", fails=True).stderr
        inbox.unknown = set()
        assert wasteful.run("digest").stdout == "mailed ada@example.org\nsent 1 mails\n"
        assert "within `digest.interval`" in wasteful.run("digest", "-u", "ada,bo").stderr
    assert set(inbox.mails) == {"ada@example.org", "bo@example.org"}
    mail = inbox.mails["bo@example.org"]
    assert (mail["From"], mail["Bcc"]) == ("HPC Research <hpc@example.org>", None)
    assert mail["Subject"].startswith(r"About a\r\nBcc: x@localhost")
    assert mail["Subject"].isprintable()
    assert mail.get_content().strip().endswith(r"{{ 7*7 }} \x1b[2J é")
    assert len(mail.get_content().splitlines()) == 1


def test_a_relay_can_ask_for_tls_and_a_password(wasteful):
    needs("openssl")
    key, certificate = wasteful.directory / "key.pem", wasteful.directory / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    wasteful.write("password", "secret\n")
    wasteful.configure(digest={"smtp_starttls": True, "smtp_user": "hpc", "smtp_password_file": "password"})

    def check(server, session, envelope, mechanism, given):
        return AuthResult(success=given == (b"hpc", b"secret"))

    with relay(wasteful, tls_context=context, require_starttls=True, auth_required=True, authenticator=check) as inbox:
        assert "certificate verify failed" in wasteful.refusal("digest", "-u", "ada")
        wasteful.environment["SSL_CERT_FILE"] = str(certificate)
        wasteful.run("digest", "-u", "ada")
    assert list(inbox.mails) == ["ada@example.org"]


def test_sendmail_gets_one_recipient_and_a_failure_uses_up_no_interval(wasteful):
    assert "cannot run" in wasteful.refusal("digest", "-u", "ada")
    wasteful.write("sendmail", '#!/bin/sh\necho "$@" >arguments\n/bin/cat >mail\n').chmod(0o755)
    wasteful.run("digest", "-u", "ada")
    assert (wasteful.directory / "arguments").read_text() == "-oi -f slurmfit -- ada\n"
    assert "\n#SBATCH --mem=5G\n" in (wasteful.directory / "mail").read_text()


def test_the_next_digest_has_only_new_runs_and_two_controllers_send_it_once(site, database_url):
    site.write("sendmail", "#!/bin/sh\n/bin/cat >/dev/null\n").chmod(0o755)
    site.configure(database=database_url, digest={"sendmail": "sendmail"})
    add_runs(site, RUNS[:2])
    with Store(database_url).transaction() as connection:
        replace_sent_at(connection, "demo", "ada", 0, START + 86400)
    assert mailing(site, time.time()).due([], print) == []
    add_runs(site, [run(100, user="ada", **BIG)])
    controllers = [mailing(site, time.time() + later) for later in (0, 1)]
    dues = [each.due([], print)[0] for each in controllers]
    assert "left 600 GiB-hours" in dues[0].mail["Subject"]
    assert [each.deliver(due) for each, due in zip(controllers, dues, strict=True)] == [True, False]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if %}", "line 1"),
        ("{{ usr }}", "'usr' is undefined"),
        ("{{ user.__class__ }}", "unsafe"),
        ("{{ 1/0 }}", "zero"),
    ],
)
def test_a_faulty_template_says_what_is_wrong(wasteful, template, message):
    wasteful.configure(digest={"template": wasteful.write("own.txt", template).name})
    with pytest.raises(SlurmfitError, match=message):
        mailing(wasteful, time.time()).due([], print)
