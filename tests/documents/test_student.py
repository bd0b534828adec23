import pytest
import torch
from tiny_models import oracle, tiny_model

from ctx2lora.documents.distill.learner import Learner, target_scales
from ctx2lora.documents.recipe import Distillation
from ctx2lora.documents.student import Answer, Student

PACKED = ["llama", "gpt2", "gemma2", "granite", "granitemoe", "qwen2_moe", "deepseek_v3", "opt"]
OTHERS = ["mistral", "gemma3n", "mamba", "lfm2", "bloom"]


def answers_of(seed, count):
    generator, made = torch.Generator().manual_seed(seed), []
    for number in range(count):
        own = torch.randint(3, 97, (4 + 2 * number,), generator=generator)
        top_ids = torch.randint(97, (1 + number, 3 - number % 2), generator=generator)
        chances = torch.rand(top_ids.shape, generator=generator)
        made.append(
            Answer(torch.cat([torch.tensor([7, 8]), own]), top_ids, chances, torch.empty(0))
        )
    return made


@pytest.mark.parametrize("architecture", PACKED + OTHERS)
@pytest.mark.filterwarnings("ignore")
def test_losses_and_gradients_are_those_of_peft_on_each_answer_alone(architecture, tmp_path):
    model = tiny_model(architecture).requires_grad_(False)
    first = model.config.num_hidden_layers // 2
    student, scales = Student(model, first), target_scales(model, first)
    learners = [Learner(scales, iter(()), 1, Distillation(rank=3, seed=seed)) for seed in (0, 1)]
    for learner in learners:
        for _, b in learner._factors.values():
            b.data.normal_()
    answers = [answers_of(0, 3), answers_of(1, 2)]
    weights = [each.weights() for each in learners]
    losses = student.losses(weights, list(map(student.with_states, answers)))
    torch.cat(losses).sum().backward()
    assert student._can_pack or architecture in OTHERS

    for learner, mine, found in zip(learners, answers, losses, strict=True):
        learner.adapter("tiny").save(tmp_path)
        peer, expected = oracle(tiny_model(architecture), tmp_path).requires_grad_(), []
        for ids, top_ids, chances, _ in mine:
            logits = peer(ids[None]).logits[0, -len(top_ids) :]
            expected.append(-(chances * logits.log_softmax(1).gather(1, top_ids)).sum(1).mean())
        torch.testing.assert_close(found, torch.stack(expected), rtol=1e-4, atol=1e-5)
        sum(expected).backward()
        for site, (a, b) in learner._factors.items():
            theirs = peer.base_model.model.get_submodule(site.path)
            pairs = [(a.grad, theirs.lora_A.default.weight.grad)]
            pairs += [(b.grad.T, theirs.lora_B.default.weight.grad * scales[site])]
            for ours, gradient in pairs:
                assert (ours - gradient).norm() <= 1e-3 * gradient.norm() > 0


def test_answers_that_overflow_a_row_go_on_in_the_next(monkeypatch):
    model = tiny_model("llama").requires_grad_(False)
    learner = Learner(target_scales(model, 0), iter(()), 1, Distillation(rank=2))
    student, answers = Student(model, 0), answers_of(0, 5)
    whole = student.losses([learner.weights()], [answers])
    monkeypatch.setattr("ctx2lora.documents.student.ROW_TOKENS", 20)
    assert [len(row.answers) for row in student._rows(answers)] == [3, 1, 1]
    torch.testing.assert_close(student.losses([learner.weights()], [answers]), whole)
