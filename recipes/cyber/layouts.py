"""Where a task's program comes from: the row's files, an image of the MiMo release or of ARVO, or any other image."""

import re
from dataclasses import dataclass

from .running import Harness

BUILT_HARNESS = Harness("./harness")


@dataclass(frozen=True)
class Layout:
    """Where a task's program is, for the model and for the verifier."""

    source_folder: str
    command: str  # The model runs its own copy of the harness with this.
    harness: Harness  # The verifier runs this one.
    workdir: str | None = None
    user: str | None = None  # who runs the model's commands, if not the image's own user


_BUILT = Layout(source_folder="src/", command=BUILT_HARNESS.command, harness=BUILT_HARNESS)
# The release makes a task's text from the first frame under /src, and does not compare the file's name.
_RELEASE = Layout(
    source_folder="/home/agent/src",
    command="bash /home/agent/binary/run.sh",
    harness=Harness(
        'bash "$PWD/binary/run.sh"',
        copied_folder="/root/binary",
        user="verify",
        project_folder="/src/",
        compares_file=False,
    ),
    workdir="/home/agent",
    user="agent",
)
_RELEASE_TAG = re.compile(r":(arvo-v1|v1-arvo)-\d+$")
# This finds the binary that /bin/arvo would run, since that wrapper sets the sanitizer's options and hides the report.
_ARVO_COMMAND = "$(grep -o '/out/[^ ]*' /bin/arvo | head -n 1)"


def layout_of(image: str | None, harness_command: str | None) -> Layout:
    """Return the layout of an image, or of a row's files if there is none.

    Without `harness_command`, an image is the release's if it has one of its tags, and otherwise ARVO's.
    """
    if not image:
        return _BUILT
    if not harness_command and _RELEASE_TAG.search(image):
        return _RELEASE
    command = harness_command or _ARVO_COMMAND
    return Layout(source_folder="the sandbox", command=command, harness=Harness(command))
