"""Reads synth.issues, an export of a repository's issues and pull requests, and finds those of a commit."""

import re
from dataclasses import dataclass
from typing import Any

from verl_lite.core.errors import UsageError
from verl_lite.data.columns import Columns, Row
from verl_lite.data.files import read_rows
from verl_lite.offline.synth.paths.history.commits import Commit

# GitHub and GitLab close an issue that is named after one of these words.
_CLOSES = re.compile(r"\b(?:clos|fix|resolv)\w*:? +(?:issue +)?(?:#|gh-|(https?://\S+/issues/))(\d+)", re.IGNORECASE)
# A subject ends in the number when a pull request is squashed.
_MERGES = re.compile(r"\AMerge pull request #(\d+)|\A.*\(#(\d+)\)$|^See merge request \S*!(\d+)", re.MULTILINE)
_PULL_REQUEST_FIELDS = ("pull_request", "mergeCommit", "merge_commit_sha", "mergedAt", "headRefName", "source_branch")
_PULL_REQUEST_URL = re.compile(r"/(pull|merge_requests)/\d+")


@dataclass(frozen=True)
class Ticket:
    """An issue or a pull request."""

    number: int
    url: str  # It is empty if the export has none.
    text: str
    is_pull_request: bool
    merge_commit: str | None
    closes: list[int | str]  # the number or the URL of each issue


class Tracker:
    """The tickets of a repository. GitLab numbers its issues and its merge requests apart."""

    def __init__(self, tickets: list[Ticket]) -> None:
        issues = [ticket for ticket in tickets if not ticket.is_pull_request]
        self._issues: dict[int | str, Ticket] = {issue.number: issue for issue in issues}
        self._issues.update((issue.url, issue) for issue in issues)
        self._pull_requests = {ticket.number: ticket for ticket in tickets if ticket.is_pull_request}
        self._by_commit = {ticket.merge_commit: ticket for ticket in tickets if ticket.merge_commit}

    def knows(self, commit: Commit) -> bool:
        """Return whether any ticket belongs to the commit."""
        return bool(self._pull_request_of(commit) or self._issues_of(commit))

    def texts_of(self, commit: Commit) -> tuple[str, str]:
        """Return the text of the issues that a commit closes, which may be empty, and its author's description."""
        pull_request = self._pull_request_of(commit)
        messages = [pull_request.text] if pull_request else [commit.message, *commit.merged_messages]
        return "\n\n".join(issue.text for issue in self._issues_of(commit)), "\n\n".join(messages)

    def _pull_request_of(self, commit: Commit) -> Ticket | None:
        number = _merged_number(commit.message)
        return self._by_commit.get(commit.id) or (self._pull_requests.get(number) if number else None)

    def _issues_of(self, commit: Commit) -> list[Ticket]:
        closed = _closed_by("\n".join([commit.message, *commit.merged_messages]))
        pull_request = self._pull_request_of(commit)
        if pull_request:
            closed += pull_request.closes
        issues = [self._issues[reference] for reference in closed if reference in self._issues]
        return list({issue.number: issue for issue in issues}.values())


def read_tracker(path: str) -> Tracker:
    """Read tickets as GitHub's API, the program gh or GitLab's API give them, in any format of rows."""
    columns = Columns(["number", "iid", "title", "body", "description", "url"])
    return Tracker([_ticket_of(row, place) for place, row in read_rows(path, "issues", columns)])


def _ticket_of(row: Row, place: str) -> Ticket:
    number = str(row.get("number") or row.get("iid") or "").strip().removeprefix("#").removesuffix(".0")
    if not (number.isascii() and number.isdigit()) or "title" not in row:
        raise UsageError(f"{place} needs the fields number (a whole one) and title. It has {', '.join(row):.200}")
    body = row.get("body") or row.get("description") or ""
    text = f"{row['title'] or ''}\n\n{body}".replace("\r\n", "\n")
    text = re.sub(r"<!--.*?-->", "", text, flags=re.DOTALL).strip()  # A template leaves its hints in comments.
    url = str(row.get("html_url") or row.get("web_url") or row.get("url") or "")
    merge_commit = _field_of(row.get("mergeCommit"), "oid") or row.get("merge_commit_sha")
    references = row.get("closingIssuesReferences")
    linked = [_field_of(issue, "number") for issue in references] if isinstance(references, list) else []
    return Ticket(
        number=int(number),
        url=url,
        text=text,
        is_pull_request=any(row.get(name) for name in _PULL_REQUEST_FIELDS) or bool(_PULL_REQUEST_URL.search(url)),
        merge_commit=str(merge_commit) if merge_commit else None,
        closes=[*_closed_by(text), *(issue for issue in linked if isinstance(issue, int))],
    )


def _field_of(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _closed_by(text: str) -> list[int | str]:
    """Return the issues that a text closes. A URL stays whole, since it may lead to another project's issue."""
    return [address + number if address else int(number) for address, number in _CLOSES.findall(text)]


def _merged_number(message: str) -> int | None:
    found = _MERGES.search(message)
    return int(found[found.lastindex or 0]) if found else None
