"""Training and evaluation by hand, on one unpacked example at a time, as the tokenizer makes it from its record."""

import json
from pathlib import Path

import torch
import transformers

BETA = 0.1


class Oracle:
    def __init__(self, model_folder):
        self.model, self.reference = (transformers.AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)

    def train(self, builder, steps, rate, warm_up):
        """Yields each step's learning rate and metrics, once it has been made."""
        optimizer = torch.optim.AdamW(self.model.parameters(), rate, weight_decay=0)
        for step in range(steps):
            now = rate * (step / warm_up if step < warm_up else (steps - step) / (steps - warm_up))
            optimizer.param_groups[0]["lr"] = now
            means = self.means(records_in(builder.trace(step)))
            means["loss"].backward()
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield {"learning_rate": now, "grad_norm": norm.item()} | {name: v.item() for name, v in means.items()}

    def evaluate(self, records):
        with torch.no_grad():
            return {name: value.item() for name, value in self.means(records).items()}

    def means(self, records):
        if "messages" in records[0]:
            chats = [record["messages"] for record in records]
            return {"loss": -torch.cat([self._log_probs(self.model, chat[:1], chat[1:]) for chat in chats]).mean()}
        chosen, rejected = (torch.stack([self._reward(r, side) for r in records]) for side in ("chosen", "rejected"))
        return {
            "loss": -torch.nn.functional.logsigmoid(chosen - rejected).mean(),
            "rewards/margins": (chosen - rejected).mean(),
            "rewards/accuracies": (chosen > rejected).float().mean(),
        }

    def _reward(self, pair, side):
        ours, theirs = (self._log_probs(m, pair["prompt"], pair[side]).sum() for m in (self.model, self.reference))
        return BETA * (ours - theirs.detach())

    def _log_probs(self, model, prompt, answer):
        """Of each token that the assistant writes."""
        ids, trained = [], []
        for number, turn in enumerate(prompt + answer):
            header = ("\n" if number else "") + f"<|im_start|>{turn['role']}\n"
            for text, is_own in ((header, False), (f"{turn['content']}<|im_end|>", turn["role"] == "assistant")):
                tokens = self.tokenizer.encode(text)
                ids += tokens
                trained += [is_own] * len(tokens)
        assert ids == self.tokenizer.apply_chat_template(prompt + answer)["input_ids"][:-1]
        all_of_them = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
        return all_of_them[range(len(ids) - 1), ids[1:]][torch.tensor(trained[1:])]


def records_in(segments):
    """A pair has three segments in its row."""
    places = dict.fromkeys((segment.batch_row, segment.file, segment.record) for segment in segments)
    return [json.loads(Path(file).read_text().splitlines()[record - 1]) for _, file, record in places]
