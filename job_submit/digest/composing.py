"""Turns a digest's contents into a mail, through the site's template."""

import re
from email import policy
from email.headerregistry import Address
from email.message import EmailMessage
from email.utils import formatdate, make_msgid, parseaddr
from importlib.resources import files
from pathlib import Path

import msgspec
from jinja2 import StrictUndefined, TemplateSyntaxError
from jinja2.sandbox import SandboxedEnvironment

from feature_store.errors import SlurmfitError
from job_submit.config.settings import Digest
from job_submit.digest.contents import Contents

# Lines are left whole up to the longest that SMTP allows, so that #SBATCH lines can be copied from any reader.
_POLICY = policy.default.clone(max_line_length=998, cte_type="7bit")
_ADDRESS = re.compile(r"\w[\w+-]*(\.[\w+-]+)*(@[\w-]+(\.[\w-]+)*)?", re.ASCII)


class NoAddress(SlurmfitError):
    pass


def address_of(user: str, domain: str | None) -> str:
    address = f"{user}@{domain}" if domain and "@" not in user else user
    # sendmail would take some names for an option, a file, a program or several people.
    if not _ADDRESS.fullmatch(address):
        raise NoAddress(
            f"{address!r} is not a mail address. Check `digest.domain`, or list the user in `digest.opt_out`."
        )
    return address


class Composer:
    def __init__(self, settings: Digest, directory: Path) -> None:
        """A relative path starts from `directory`."""
        self._domain = settings.domain
        name, sender = parseaddr(settings.sender)
        try:
            self.sender = address_of(sender, settings.domain)
        except NoAddress:
            raise SlurmfitError(
                '`digest.sender` and `digest.domain` make no mail address. Write them like "hpc" and "example.org".'
            ) from None
        user, _, domain = self.sender.partition("@")
        self._from = Address(name, user, domain)
        self._source = directory / settings.template if settings.template else files(__package__) / "digest.txt"
        environment = SandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        environment.filters["figure"] = "{:,.0f}".format
        try:
            self._template = environment.from_string(self._source.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise SlurmfitError(f"{self._source} is not UTF-8 text. Save it as UTF-8.") from None
        except TemplateSyntaxError as error:
            raise SlurmfitError(f"{self._source}, line {error.lineno}: {error.message} Mend the template.") from None

    def mail_to(self, user: str, contents: Contents) -> EmailMessage:
        recipient = address_of(user, self._domain)
        try:
            text = self._template.render(msgspec.to_builtins(contents))
        # A template can raise whatever its expressions can.
        except Exception as error:
            raise SlurmfitError(f"{self._source} failed: {error}. Mend the template.") from None
        subject, _, body = text.lstrip().partition("\n")
        mail = EmailMessage(_POLICY)
        mail["From"], mail["To"] = self._from, recipient
        # A job's name could hold an encoded word, which is decoded here and may hide a line break.
        mail["Subject"] = " ".join(subject.removeprefix("Subject:").split()).replace("=?", "= ?")
        mail["Date"] = formatdate(localtime=True)
        mail["Message-ID"] = make_msgid(domain=self._from.domain or "localhost")
        # Keeps out-of-office replies away.
        mail["Auto-Submitted"] = "auto-generated"
        mail.set_content(body.lstrip("\n"))
        return mail
