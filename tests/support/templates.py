"""Tiny models whose chat templates behave like those of the families that are trained as agents."""

from tests.support.models import TEMPLATE, build_tokenizer, save_model

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_TEMPLATE = """\
{% if tools %}<|im_start|>system\\n{% for t in tools %}{{ t.function | tojson }}\\n{% endfor %}\
Answer in <tool_call> tags.<|im_end|>GAP{% endif %}\
{% for m in messages %}\
{% if m.role == 'tool' %}<|im_start|>user\\n<tool_response>{{ m.content }}</tool_response>\
{% elif m.role == 'assistant' %}<|im_start|>assistant\\nREASONING{{ m.content | trim }}\
{% for c in m.tool_calls or [] %}CALL{% endfor %}\
{% else %}<|im_start|>{{ m.role }}\\n{{ m.content }}{% endif %}<|im_end|>GAP\
{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant\\nOPENING{% endif %}"""
_JSON_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
_XML_CALL = (
    "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
)

_ALTERNATING = (
    "{% for m in messages %}{% if not loop.first and m.role == loop.previtem.role %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


def _template(gap="\\n", reasoning="", opening="", call=_JSON_CALL):
    text = _TEMPLATE
    for word, value in {"GAP": gap, "REASONING": reasoning, "OPENING": opening, "CALL": call}.items():
        text = text.replace(word, value)
    return text.replace("\\n", "{{ '\\n' }}")  # Jinja strips a plain one after a block


TEMPLATES = {
    "chatml": _template(),
    # It opens the reasoning for the model, and never shows it again.
    "drops_reasoning": _template(reasoning="{# m.reasoning_content #}", opening="<think>\\n", call=_XML_CALL),
    "no_newline": _template(
        gap="",
        reasoning="{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
        call=_XML_CALL,
    ),
    "other_form": _template(call="<tool_call>{{ c.function.name }}<arg_key>a</arg_key></tool_call>"),
    "no_tools": _ALTERNATING + TEMPLATE,
}


def save_agent_model(template, folder):
    save_model("dense", folder, max_position_embeddings=16384)
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(folder)
    return str(folder)
