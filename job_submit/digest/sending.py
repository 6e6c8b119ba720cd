"""Hands a mail to the site's SMTP relay, or to its sendmail."""

import smtplib
import ssl
import subprocess
from contextlib import closing, suppress
from email.message import EmailMessage
from pathlib import Path

from feature_store.errors import SlurmfitError
from job_submit.config.settings import Digest

TIMEOUT_S = 60
# From sysexits.h.
_NO_SUCH_USER = 67


class MailRefused(SlurmfitError):
    """The mail system works, but not for this recipient."""


def send(mail: EmailMessage, sender: str, settings: Digest, directory: Path) -> None:
    """A relative path starts from `directory`."""
    if settings.smtp_host:
        _by_smtp(mail, sender, settings.smtp_host, settings, directory)
    else:
        _by_sendmail(mail, sender, directory / settings.sendmail)


def _by_sendmail(mail: EmailMessage, sender: str, program: Path) -> None:
    fix = "Check `digest.sendmail`, or set `digest.smtp_host`."
    command = [str(program), "-oi", "-f", sender, "--", str(mail["To"])]
    try:
        result = subprocess.run(
            command, input=mail.as_bytes(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, timeout=TIMEOUT_S
        )
    except OSError as error:
        raise SlurmfitError(f"cannot run {program}: {error.strerror}. {fix}") from None
    except subprocess.TimeoutExpired:
        raise SlurmfitError(f"{program} did not finish in {TIMEOUT_S} s. {fix}") from None
    cause = result.stderr.decode(errors="replace").strip()[-200:] or f"status {result.returncode}"
    if result.returncode == _NO_SUCH_USER:
        raise MailRefused(f"sendmail refused {mail['To']}: {cause}")
    if result.returncode:
        raise SlurmfitError(f"{program} failed: {cause}. {fix}")


def _by_smtp(mail: EmailMessage, sender: str, host: str, settings: Digest, directory: Path) -> None:
    password = ""
    if settings.smtp_user:
        if not (settings.smtp_starttls and settings.smtp_password_file):
            raise SlurmfitError("`digest.smtp_user` needs `smtp_password_file` and `smtp_starttls = true`. Set both.")
        password = (directory / settings.smtp_password_file).read_text(errors="replace").strip()
    try:
        with closing(smtplib.SMTP(host, settings.smtp_port, timeout=TIMEOUT_S)) as relay:
            if settings.smtp_starttls:
                relay.starttls(context=ssl.create_default_context())
            if settings.smtp_user:
                relay.login(settings.smtp_user, password)
            relay.send_message(mail, sender, [str(mail["To"])])
            # The relay has the mail, so it must not be sent again whatever follows.
            with suppress(OSError):
                relay.quit()
    except smtplib.SMTPRecipientsRefused as error:
        ((code, words),) = error.recipients.values()
        raise MailRefused(f"the relay refused {mail['To']}: {code} {words.decode(errors='replace')}") from None
    except (OSError, UnicodeError) as error:
        raise SlurmfitError(
            f"cannot send mail through {host}:{settings.smtp_port}: {error}. Check the relay and the `smtp_` settings."
        ) from None
