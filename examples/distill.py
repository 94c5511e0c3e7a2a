"""On-policy distillation: the student writes, and a teacher says how likely each of its tokens was.

litpolicy fit --config grpo.yaml --model distill.Distill --model.teacher HuggingFaceTB/SmolLM2-360M-Instruct
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpolicy.errors import UsageError
from litpolicy.lightning_modules import RolloutAlgorithm


class Distill(RolloutAlgorithm):
    """Minimise KL(student ‖ teacher) on the student's own answers.

    Args:
        model_name_or_path: The student.
        teacher: A Hub id or a model folder, with the student's vocabulary.
        num_generations: Answers sampled for each prompt.
    """

    def __init__(self, model_name_or_path: str, *, teacher: str, num_generations: int = 4, **settings):
        # The reward only watches: val/reward is the teacher's mean log-probability of the student's answers.
        rewards = [self.teacher_likes]
        super().__init__(model_name_or_path, num_generations=num_generations, kl_coef=0, rewards=rewards, **settings)
        self.teacher_name = teacher
        self.teachers = []  # in a list, so that Lightning neither trains nor saves it

    def teacher_log_probs(self, ids, is_target):
        """Return the teacher's log-probability of each target in one sequence."""
        if not self.teachers:
            if AutoTokenizer.from_pretrained(self.teacher_name).get_vocab() != self.lm.source.tokenizer.get_vocab():
                raise UsageError("model.teacher must have the student's vocabulary.")
            dtype = torch.float32 if self.device.type == "cpu" else "auto"
            self.teachers.append(AutoModelForCausalLM.from_pretrained(self.teacher_name, dtype=dtype).to(self.device))
        ids = torch.as_tensor(ids, device=self.device)
        places = torch.as_tensor(is_target, device=self.device).nonzero()[:, 0]
        with torch.no_grad():
            logits = self.teachers[0](ids[None], logits_to_keep=places - 1).logits[0].float()
        return (logits / self.sampling.temperature).log_softmax(-1).gather(1, ids[places, None])[:, 0]

    def teacher_likes(self, prompt_ids, completion_ids):
        rewards = []
        for prompt, answer in zip(prompt_ids, completion_ids, strict=True):
            is_target = [False] * len(prompt) + [True] * len(answer)
            rewards.append(self.teacher_log_probs(prompt + answer, is_target).mean().item())
        return rewards

    def update(self, batches):
        rollout = self.roll_out(batches)
        pieces = self.pieces(rollout, torch.arange(len(rollout.samples)))
        teacher = torch.zeros_like(rollout.sampled)
        for index in {index for piece in pieces for index in rollout.sequence[piece.places].tolist()}:
            parts = [self.teacher_log_probs(one.ids, one.is_target) for one in rollout.samples[index].sequences]
            teacher[rollout.sequence == index] = torch.cat(parts)

        kl = torch.zeros((), device=self.device)
        for piece in pieces:
            log_probs = self.score(piece).log_probs
            advantages = teacher[piece.places] - log_probs.detach()
            loss = -(advantages * log_probs).sum() / len(teacher)
            loss.backward()
            kl -= advantages.sum() / len(teacher)
        self.log_mean({"teacher_kl": self.global_sum(kl)}, len(teacher))
        self.apply_gradients(self.trained_parameters())
