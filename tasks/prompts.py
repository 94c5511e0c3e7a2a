"""What the tasks that write their own prompts share."""

from litpolicy.runtime.types import Messages

OTHER_TEXT = "For chats or prompts of your own, add --data TextData."  # ends a message about rows of another kind


def chat_prompt(instruction: str, request: str) -> Messages:
    """Build a user's message, after a system message unless the instruction is empty."""
    system = [{"role": "system", "content": instruction}] if instruction else []
    return [*system, {"role": "user", "content": request}]
