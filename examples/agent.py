"""A coding agent for any OpenAI-compatible endpoint. It works in the current folder.

OPENAI_BASE_URL=... OPENAI_API_KEY=... python agent.py MODEL "Fix the tests, and commit"
"""

import argparse
import sys
import threading
from typing import Any

from openai import OpenAI

import corral

INSTRUCTIONS = (
    "You are a coding agent in the user's project. Look before you edit, edit with apply_patch, "
    "and run the tests. Commands run in a sandbox, and the user can allow what it denies."
)
terminal = threading.Lock()  # Calls run side by side, and each may have a question.


def show(text: str) -> None:
    """What a model writes must not drive the terminal."""
    print("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text))


def ask(request: corral.ApprovalRequest) -> corral.Decision:
    with terminal:
        print(f"\n{request.summary}\nAllow? [y/N] ", end="", flush=True)
        return "approved" if sys.stdin.readline().strip().lower() in ("y", "yes") else "denied"


def main(model: str, task: str) -> None:
    history: list[Any] = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": task},
    ]
    with OpenAI() as openai, corral.connect() as client:
        session = client.session(cwd=".", approval="on-failure", on_approval=ask)
        while True:
            step = session.step(format="chat")
            reply = openai.chat.completions.create(model=model, messages=history, tools=step.tools)
            message = reply.choices[0].message
            if message.content:
                show(message.content)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                if call.type == "function":
                    show(f"> {call.function.name} {call.function.arguments}")
            history += [message, *step.dispatch(message)]
            for result in step.results:  # A failure is one more thing for the model to read.
                show(f"[{result.status}] {result.text}")
        session.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("task")
    main(**vars(parser.parse_args()))
