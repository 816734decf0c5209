"""The call to the LLM proposer. The harness writes the prompt and judges the reply."""

import os
from typing import Any, cast

from ...core.decisions import AskLlm
from ...core.spec import Llm
from .events import LlmAnswered

MAX_REPLY_TOKENS = 4096
MAX_RECORDED_CHARACTERS = 50_000


def ask(llm: Llm, question: AskLlm) -> LlmAnswered:
    import openai

    key = os.environ.get(llm.api_key_env, "").strip() if llm.api_key_env else None
    if key == "":
        return LlmAnswered(error=f"{llm.api_key_env} is not set")

    def recordable(text: str) -> str:
        return (text.replace(key, "[key]") if key else text)[:MAX_RECORDED_CHARACTERS]

    # Without a key of our own, the SDK would send OPENAI_API_KEY to whatever endpoint this is.
    client = openai.OpenAI(base_url=llm.base_url, api_key=key or "none", timeout=llm.timeout_s, max_retries=1)
    request: dict[str, Any] = {"model": llm.model, "messages": question.messages}
    schema = {"type": "json_schema", "json_schema": {"name": "proposal", "schema": question.reply_schema}}
    try:
        with client:
            try:
                completion = client.chat.completions.create(
                    **request, response_format=cast(Any, schema), max_completion_tokens=MAX_REPLY_TOKENS
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError):
                # Not every compatible endpoint takes a schema. The reply is checked against it either way.
                completion = client.chat.completions.create(**request)
        return LlmAnswered(reply=recordable(completion.choices[0].message.content or ""))
    except (openai.OpenAIError, ValueError, AttributeError, LookupError, TypeError) as error:
        # The SDK hands on whatever a 200 holds, so a body that is no completion fails as the last four.
        return LlmAnswered(error=recordable(f"{type(error).__name__}: {error}"))
