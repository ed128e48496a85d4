"""The backend for SmolVLM on a CPU."""

from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from autov_cli.errors import InputError
from autov_cli.types import Message, Reply
from autov_cli.vlm.backend import (
    Gaze,
    Picture,
    Prompt,
    RankingBackend,
    View,
    attention_layers,
    on_grids,
)
from autov_cli.vlm.chat import Chat, Steps
from autov_cli.vlm.choices import WeighingBackend
from autov_cli.vlm.families.smolvlm import SmolVLM, Tiling
from autov_cli.vlm.fast.checkpoint import Checkpoint, read_settings
from autov_cli.vlm.fast.decoder import Decoder, Segment
from autov_cli.vlm.hardware import Hardware
from autov_cli.vlm.loops import loops


class FastBackend(WeighingBackend[View], RankingBackend):
    brief = SmolVLM.brief

    @staticmethod
    def runs(folder: Path) -> bool:
        config = read_settings(folder / "config.json")
        return (
            config.get("model_type") == "idefics3"
            and not config.get("quantization_config")
            and Decoder.runs(config.get("text_config", {}))
            and read_settings(folder / "generation_config.json").get("repetition_penalty", 1) == 1
        )

    def __init__(self, folder: Path, hardware: Hardware, tower_ranges: Path | None = None) -> None:
        self.checkpoint = Checkpoint(folder, tower_ranges)
        self.decoder = Decoder(self.checkpoint, hardware)
        self.decoder.load_ahead()
        self.chat = _chat(self.checkpoint)
        settings = read_settings(folder / "processor_config.json").get("image_processor")
        settings = settings or read_settings(folder / "preprocessor_config.json")
        if not settings.keys() >= {"max_image_size", "size", "image_mean", "image_std"}:
            raise InputError(f"{folder} lacks its processor's settings; save them there.")
        self.tiling = Tiling(settings, self.chat.tokenizer)
        from autov_cli.vlm.fast.cpu_tower import CpuTower  # OpenVINO loads while the decoder does

        self._tower = CpuTower(self.checkpoint, hardware, self.tiling.side)
        # A prompt's opening runs to its first image's end, and serves all prompts on that image.
        self._openings: WeakKeyDictionary[View, Segment] = WeakKeyDictionary()
        self._endings: WeakKeyDictionary[Prompt[View], Segment] = WeakKeyDictionary()

    def encode(self, pictures: Sequence[Picture]) -> list[View]:
        return self.tiling.encode(pictures, self._tower)

    def read(self, views: Sequence[View]) -> None:
        for view in views:
            self._ending(Prompt((view,), ""))
        self.decoder.advance([self._openings[view] for view in views])

    def attend(self, prompts: Sequence[Prompt[View]]) -> list[list[NDArray[np.float32]]]:
        endings, layers = [*map(self._ending, prompts)], attention_layers(self.decoder.depth)
        self.decoder.advance(endings, layers.stop)
        found = []
        for prompt, ending in zip(prompts, endings, strict=True):
            weights = torch.stack([ending.attention(layer) for layer in layers])[:, :, 0].mean(
                (0, 1)
            )
            is_image = np.array(self.chat.prompt_ids(prompt)) == self.chat.image_token
            found.append(on_grids(weights.numpy()[is_image], prompt.views))
        return found

    def watch(self, prompts: Sequence[Prompt[View]], questions: Sequence[str]) -> list[Gaze]:
        endings, gazes = [*map(self._ending, prompts)], []
        self.decoder.advance(endings)
        for prompt, question, ending in zip(prompts, questions, endings, strict=True):
            ids = torch.tensor(self.chat.prompt_ids(prompt))
            asked = [*self.chat.question_rows(prompt, question)]
            layers = [ending.attention(n, [*asked, -1]) for n in range(self.decoder.depth)]
            weights = torch.cat(layers)
            attention = torch.stack([weights[:, -1], weights[:, :-1].amax(1)])
            chances = self.decoder.logits(ending.hidden[[*asked[:-1], -1]]).log_softmax(-1)
            gaze = Gaze(
                attention[..., ids == self.chat.image_token],
                self.decoder.final_states(ending.hidden[-1]).float(),
                chances[-1].max(),
                chances[range(len(asked) - 1), ids[asked[1:]]].sum(),
            )
            gazes.append(gaze)
        return gazes

    def features(self, prompts: Sequence[Prompt[View]]) -> list[tuple[Tensor, Tensor]]:
        overviews = [prompt.views[-1].overview for prompt in prompts]
        words = [self.decoder.embed(self.chat.question_ids(prompt.text)) for prompt in prompts]
        segments = [Segment(torch.cat(pair)) for pair in zip(overviews, words, strict=True)]
        self.decoder.advance(segments, 1)
        return [
            (segment.hidden[: len(overview)], segment.hidden[len(overview) :])
            for segment, overview in zip(segments, overviews, strict=True)
        ]

    def losses(self, prompts: Sequence[Prompt[View]], answers: Sequence[str]) -> list[float]:
        wanted = [
            *map(self.chat.answer_ids, (prompt.text for prompt in prompts), answers, strict=True)
        ]
        logs = self._likelihoods(prompts, wanted)
        return [-log / len(ids) for log, ids in zip(logs, wanted, strict=True)]

    def _likelihoods(
        self, prompts: Sequence[Prompt[View]], starts: Sequence[list[int]]
    ) -> list[float]:
        endings = [*map(self._ending, prompts)]
        replies = [*map(Segment.then, endings, map(self.decoder.embed, starts), strict=True)]
        self.decoder.advance(replies)
        logs = []
        for ending, reply, ids in zip(endings, replies, starts, strict=True):
            before_each = torch.cat([ending.hidden[-1:], reply.hidden[:-1]])
            chances = self.decoder.logits(before_each).log_softmax(-1)
            logs.append(chances[range(len(ids)), ids].sum().item())
        return logs

    def generate(
        self, prompts: Sequence[Prompt[View]], max_new_tokens: int, alphabet: str = ""
    ) -> list[Reply]:
        live = dict(enumerate(map(self._ending, prompts)))
        lengths = [each.start + len(each.hidden) for each in live.values()]
        rooms = [*map(self.chat.room_after, lengths)]
        replies: list[Steps] = [[] for _ in prompts]
        while live:
            self.decoder.advance(list(live.values()))
            last = torch.stack([segment.hidden[-1] for segment in live.values()])
            scores = self.decoder.logits(last).log_softmax(-1)
            if alphabet:
                scores.masked_fill_(self.chat.barred(alphabet, scores.shape[1]), -torch.inf)
            chances, tokens = scores.max(-1)
            steps = zip(list(live), tokens.tolist(), chances.tolist(), strict=True)
            for index, token, chance in steps:
                replies[index].append((token, chance))
                is_full = len(replies[index]) == min(max_new_tokens, rooms[index])
                said = [each for each, _ in replies[index]]
                goes_on = self.chat.tell(prompts[index].listener, said) and not is_full
                if not goes_on or token in self.chat.stop_tokens or loops(torch.tensor([said])):
                    del live[index]
                else:
                    live[index] = live[index].extended(self.decoder.embed([token]))
        return [*map(self.chat.reply, replies, lengths, strict=True)]

    def _ending(self, prompt: Prompt[View]) -> Segment:
        """All that follows the prompt's first image. No layer runs until it is advanced."""
        if prompt not in self._endings:
            ids = self.chat.prompt_ids(prompt)
            embeddings = self.decoder.embed(ids)
            if prompt.views:
                is_image = np.array(ids) == self.chat.image_token
                embeddings[is_image] = torch.cat([view.tokens for view in prompt.views])
            if prompt.history or not prompt.views:  # it has no opening in common with others
                return Segment(embeddings, watched=True)
            first = prompt.views[0]
            split = ids.index(first.ids[0]) + len(first.ids)
            opening = self._openings.setdefault(first, Segment(embeddings[:split]))
            self._endings[prompt] = opening.then(embeddings[split:], watched=True)
        return self._endings[prompt]


def _template(images: int, text: str, history: Sequence[Message]) -> str:
    earlier = "".join(f"{role.title()}: {said}<end_of_utterance>\n" for role, said in history)
    shown = "<image>" * images or " "
    return f"<|im_start|>{earlier}User:{shown}{text}<end_of_utterance>\nAssistant:"


def _chat(checkpoint: Checkpoint) -> Chat:
    config, text_config = checkpoint.config, checkpoint.config["text_config"]
    sources = (read_settings(checkpoint.folder / "generation_config.json"), text_config, config)
    stated = (ids for each in sources if (ids := each.get("eos_token_id")) is not None)
    return Chat(
        Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")),
        _template,
        config["image_token_id"],
        set(np.atleast_1d(next(stated, [])).tolist()),
        text_config.get("max_position_embeddings", 2048),
    )
