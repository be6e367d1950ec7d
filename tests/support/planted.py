"""Made-up secrets, a config that has each in another place, and plug-ins that spill them."""

import json
import os
import random
import string
import uuid
from pathlib import Path

_random = random.Random(27)


def _text(length, alphabet=string.ascii_letters + string.digits):
    return "".join(_random.choices(alphabet, k=length))


SECRETS = {
    "PGPASSWORD": "hunter2x",
    "accessToken": f"ya29.{_text(40)}",
    "clientSecret": f"{_text(5)}~{_text(9)}.{_text(7)}",
    "auth": f"{_text(22)}==",
    "bearer": f"eyJ{_text(17)}.eyJ{_text(30)}.{_text(27)}",
    "odd_name": f"pl{_text(7)}9",
    "pin": "73920184466",
    "phrase": "correct horse battery staple",
    "pem_line": _text(64),
    "header": f"xoxb-{_text(11, string.digits)}-{_text(24)}",
    "listed": str(uuid.UUID(int=_random.getrandbits(128))),
    "accented": "pässwörd-größe7",
    "quoted": 'a"b\\c-9quoted',
    "connection_string": f"Pw7{_text(6)}",
    "url_token": f"ghp_{_text(36)}",
    "url_password": f"p4{_text(6)}",
    "url_slashed_password": f"w{_text(12)}/K7{_text(8)}",
    "url_query": _text(32, "0123456789abcdef"),
    "url_path": _text(24),
    "variable": f"v{_text(8)}1",
    "template_argument": f"t{_text(10)}2",
    "environment_argument": f"AKIA{_text(16, string.ascii_uppercase + string.digits)}",
    "pasted_key": f"sk-proj-{_text(30)}",
    "from_environment": f"e{_text(9)}3",
    "from_environment_word": "swordfishes",
    "from_environment_in_text": f"i{_text(9)}4",
    "from_environment_typed": f"j{_text(9)}5",
    "unused_default": f"d{_text(9)}6",
    "read_by_a_plugin": f"hf_{_text(34)}",
    "command_variable": f"c{_text(9)}7",
    "command_flag": f"f{_text(9)}8",
    "command_joined_flag": f"g{_text(9)}9",
    "command_word": f"h{_text(9)}0",
}
ENVIRONMENT = {
    "PLANTED_A": SECRETS["from_environment"],
    "PLANTED_B": SECRETS["from_environment_word"],
    "PLANTED_C": SECRETS["from_environment_in_text"],
    "PLANTED_D": SECRETS["from_environment_typed"],
    "PLANTED_E": SECRETS["read_by_a_plugin"],
}
ARGUMENTS = "--api-key {command_flag} --auth={command_joined_flag} {command_word}".format(**SECRETS)
COMMAND_VARIABLE = f"KEY={SECRETS['command_variable']}"


def planted_settings():
    """Everything but the commands. Nothing connects to these URLs."""
    own = SECRETS
    arguments = {name: own[name] for name in ("accessToken", "clientSecret", "auth", "bearer", "odd_name", "phrase")}
    arguments |= {
        "pin": int(own["pin"]),
        "identity": f"-----BEGIN PRIVATE KEY-----\n{own['pem_line']}\n-----END PRIVATE KEY-----",
        "client": {"headers": {"X-Team": f"Bearer {own['header']}"}, "pool": [{"id": own["listed"]}]},
        "words": [own["accented"], own["quoted"]],
        "dsn": f"Server=db;Uid=me;Pwd={own['connection_string']};",
        "repository": f"https://{own['url_token']}@localhost/a.git",
        "hook": f"https://localhost/hooks/{own['url_path']}",
        "a": "${oc.env:PLANTED_A}",
        "b": f"${{oc.env:PLANTED_B,{own['unused_default']}}}",
        "c": "Token ${oc.env:PLANTED_C}",
    }
    return {
        "reward.kwargs": arguments,
        "sandbox.variables": {"PGPASSWORD": own["PGPASSWORD"], "DB": own["variable"]},
        "data.apply_chat_template_kwargs": {"customer": own["template_argument"]},
        "agent.env": f"{__file__}:Spilling",
        "agent.env_kwargs": {"account": own["environment_argument"]},
        "eval.api_key_env": own["pasted_key"],
        "reward.judge.model": "${oc.env:PLANTED_D}",
        "audit.out": f"https://me:{own['url_password']}@localhost/out.jsonl?sig={own['url_query']}",
        "sandbox.namespace": f"s3://id:{own['url_slashed_password']}@bucket/a",
    }


def leaks(content):
    """The names of the secrets in text or bytes, as they are or escaped."""
    content = content.encode() if isinstance(content, str) else content

    def forms(secret):
        yield from (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], json.dumps(repr(secret))[2:-2])
        yield secret.encode("ascii", "backslashreplace").decode().replace("\\xe4", "\\xE4")

    return [name for name, secret in SECRETS.items() if any(form.encode() in content for form in forms(secret))]


def leaks_under(folder):
    found = {str(path): leaks(path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}
    return {path: names for path, names in found.items() if names}


def spilling_reward(solution_str, **arguments):
    """It prints its arguments, and quotes them in an error for some replies."""
    assert arguments["a"] == SECRETS["from_environment"] and arguments["auth"] == SECRETS["auth"]
    arguments = {name: arguments[name] for name in planted_settings()["reward.kwargs"]}
    print("calling with", arguments, flush=True)
    number = sum(map(ord, solution_str))
    if number % 3 == 0:
        raise ValueError(f"refused {arguments} for {os.environ['PLANTED_E']}")
    return number % 7 / 7


class Spilling:
    def __init__(self, account):
        self._account = account

    def close(self):
        raise OSError(f"cannot log {self._account} out")
