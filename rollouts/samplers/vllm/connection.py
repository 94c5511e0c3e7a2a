"""What is particular to the connection to a vLLM server."""

from http import HTTPStatus

from litpolicy.runtime.machine.connection import Address, Connection, StatusError, UnsuitableError, route

KEY_VARIABLE = "VLLM_API_KEY"


def server_address(given: str) -> Address:
    """Read an entry of `model.vllm_url`."""
    return Address.parse(given, "model.vllm_url", KEY_VARIABLE)


class VllmConnection(Connection):
    """Calls a vLLM server directly. It shares a folder with the run, so no proxy belongs between them."""

    def __init__(self, address: Address, seconds: float) -> None:
        super().__init__(address, seconds, KEY_VARIABLE, heeds_proxies=False)

    async def text(self, path: str) -> str:
        """Return the text at a path, which every suitable server has."""
        try:
            return await super().text(path)
        except StatusError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            problem = f"has no {route(path)}, so it is no vLLM 0.32 or later in its development mode"
            raise UnsuitableError(problem) from None
