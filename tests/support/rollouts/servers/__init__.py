"""vLLM servers for tests: a stand-in, or the real thing where LITPOLICY_TEST_VLLM names its environment."""
