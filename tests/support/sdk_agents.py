"""Agents written for hosted models, on the makers' SDKs. Each offers `add` and returns its last reply's text.

As a program, it runs the one that the first word of its task names.
"""

import json
import sys

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds."}


def add(arguments):
    return str(arguments["a"] + arguments["b"])


def chat(task, stream):
    import openai

    messages, tools = (
        [{"role": "user", "content": task}],
        [{"type": "function", "function": ADD | {"parameters": SCHEMA}}],
    )
    with openai.OpenAI() as client:
        while True:
            request = {"model": "m", "messages": messages, "tools": tools, "temperature": 0}
            if stream:
                with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                    completion = events.get_final_completion()
            else:
                completion = client.chat.completions.create(**request)
            assert completion.usage.completion_tokens
            if not (message := completion.choices[0].message).tool_calls:
                return message.content
            # As frameworks do, it keeps calls in a form of its own and writes them out anew.
            calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
            functions = [{"name": name, "arguments": json.dumps(a, indent=3, sort_keys=True)} for name, a in calls]
            entries = [{"id": f"c{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
            messages.append({"role": "assistant", "content": message.content, "tool_calls": entries})
            messages += [{"role": "tool", "tool_call_id": f"c{i}", "content": add(a)} for i, (_, a) in enumerate(calls)]


def responses(task, stream):
    """When it streams it refers to the previous response, and otherwise it sends everything again."""
    import openai

    request = {"model": "m", "instructions": "Add.", "tools": [ADD | {"type": "function", "parameters": SCHEMA}]}
    items = [{"role": "user", "content": task}]
    with openai.OpenAI() as client:
        while True:
            if stream:
                with client.responses.stream(**request, input=items) as events:
                    response = events.get_final_response()
                items, request["previous_response_id"] = [], response.id
            else:
                response = client.responses.create(**request, input=items)
                items += response.output
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            for call in calls:
                output = add(json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


def messages(task, stream):
    import anthropic

    history = [{"role": "user", "content": task}]
    request = {"model": "m", "max_tokens": 2000, "system": "Add.", "tools": [ADD | {"input_schema": SCHEMA}]}
    with anthropic.Anthropic() as client:
        while True:
            if stream:
                with client.messages.stream(**request, messages=history, thinking={"type": "adaptive"}) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**request, messages=history)
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": add(call.input)} for call in calls]
            history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def doubter(task, stream):
    """It needs no tools, so any model can answer it."""
    import openai

    history = [{"role": "user", "content": task}]
    with openai.OpenAI() as client:
        for _ in range(3):
            reply = client.chat.completions.create(model="m", messages=history, max_tokens=12).choices[0].message
            history += [reply, {"role": "user", "content": "Are you sure?"}]
    return reply.content


if __name__ == "__main__":
    text = sys.stdin.read()
    print(globals()[text.split()[0]](text, "streaming" in text))
