"""The finished run that `--extend` goes on from."""

from pathlib import Path
from typing import Any

from llama_small import storage
from llama_small.config.fields import flag_name
from llama_small.config.identity import Config, edited_files, is_from_another_release
from llama_small.config.saved import read_run_config
from llama_small.config.settings import LENGTH_SETTINGS
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.file_names import STATE_FILE, SUMMARY_FILE, checkpoint_folder, is_run_folder
from llama_small.storage import fingerprint


class ExtendedRun:
    def __init__(self, name: str) -> None:
        self.folder = Path(name).expanduser()
        if not (self.folder / SUMMARY_FILE).is_file():
            raise UserError(
                f"--extend: {name} is no finished run. Its own command goes on with a stopped one."
            )
        self.summary = storage.read_json(self.folder / SUMMARY_FILE)
        self.steps: int = self.summary["steps"]
        self.checkpoint = checkpoint_folder(self.folder, self.steps)
        if not (self.checkpoint / STATE_FILE).is_file():
            raise UserError(
                f"--extend needs {self.checkpoint}, which is gone. --init-from needs only weights."
            )
        self.fingerprint = fingerprint(storage.read_json(self.checkpoint / STATE_FILE)["crc32"])

    def first_token_budget(self) -> int | None:
        """That of the first run in a line of extensions, as far as their folders are left."""
        config = read_run_config(self.folder)
        while (earlier := config["requested"].get("extend")) and is_run_folder(Path(earlier)):
            config = read_run_config(Path(earlier))
        settings = config["settings"]
        if config["requested"].get("epochs") or not any(map(config["requested"].get, LENGTH_SETTINGS)):
            return settings.get("read_tokens")
        tokens_of_steps = settings["max_steps"] * settings["batch_size"] * settings["seq_len"]
        return int(settings.get("read_tokens") or config["requested"]["max_tokens"] or tokens_of_steps)

    def check(self, config: Config, changes: dict[str, Any]) -> None:
        """Against the extension's config, and how its model differs from a plain LLaMA."""
        saved = read_run_config(self.folder)
        recorded = saved["fingerprints"]
        fingerprints = config["fingerprints"]
        edited = [
            flag_name(name)
            for name in ("variant", "optimizer")
            if recorded.get(name) != fingerprints.get(name)
        ]
        if not is_from_another_release(saved):
            edited += edited_files(saved, config)
        elif "model_source" in changes:
            edited.append("model/")
        if edited:
            raise UserError(
                f"the code of {', '.join(edited)} has changed since {self.folder} was trained. "
                "Go back to that code to extend it."
            )
        if saved["settings"].get("lora") and recorded["base"] != fingerprints["base"]:
            raise UserError(
                f"{config['settings']['model']} has changed since {self.folder} was trained, and its "
                "adapters suit no other weights. Restore that model, or fine-tune anew."
            )
        if recorded["validation"] != fingerprints["validation"]:
            raise UserError(
                f"the validation text is no longer that of {self.folder}, which may have trained on it. "
                "Restore its data, or go on from its weights with --init-from."
            )
        if recorded["data"] != fingerprints["data"]:
            say(f"The training tokens are not those of {self.folder}, so some may come a second time.")
