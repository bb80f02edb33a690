"""What `--help` prints for a command: an example first, and a word for each value in place of its Python type."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

EXAMPLES = {
    "download": ["urls.txt", "hf://wikimedia/wikipedia/20231101.en/train --limit 2", "src/ --subset code"],
    "filter": ["--language en --rules fineweb --mask-pii", '--where "bytes > 500"'],
    "dedup": ["--threshold 0.9", "--passages --decontaminate test.jsonl"],
    "tokenize": ["--tokenizer openai-community/gpt2 --validation-fraction 0.001"],
    "build": ["configs/demo.toml", "--lock manifests/demo.lock"],
    "export": ["--format parquet --out kept/"],
    "status": ["--dir data"],
    "verify": ["--lock manifests/demo.lock"],
    "pin": ["my-data.lock"],
    "prune": ["--dry-run"],
    "show": ["part-0.jsonl.zst:826", "https://example.com/page"],
    "find": ['--text "lorem ipsum" > takedown.txt', "--removed --sample 10"],
    "stats": ["--by domain"],
    "explain": ["part-0.jsonl.zst:826"],
    "report": ["--out report.html"],
    "push": ["s3://bucket/my-data"],
    "pull": ["s3://bucket/my-data --dir my-data"],
    "restore": ["part-0.jsonl.zst:826"],
    "remove": ["part-0.jsonl.zst:826", "- < takedown.txt"],
}
_VALUES = {
    **dict.fromkeys(("dir", "cache_dir"), "FOLDER"),
    **dict.fromkeys(("memory", "max_record_size", "slurm_memory"), "SIZE"),
    **dict.fromkeys(("patience", "timeout"), "SECONDS"),
    **dict.fromkeys(("where", "by"), "SQL"),
    **dict.fromkeys(("num_perm", "sample", "limit", "bands", "retries", "workers", "seed", "slurm_cpus"), "N"),
    **dict.fromkeys(("shingle_width", "decontaminate_width", "passage_width"), "N"),
    **dict.fromkeys(("executor", "engine", "extractor", "subset", "slurm_partition", "slurm_account"), "NAME"),
    **dict.fromkeys(("lock", "decontaminate"), "FILE"),
    "threshold": "FRACTION",
    "separator": "TEXT",
    "slurm_option": "KEY=VALUE",
    "out": "PATH",
}


def _value(flag: Any) -> str:
    return flag.metavar or _VALUES.get(flag.name) or flag.name.rpartition("_")[2].upper()


def _meaning(flag: Any) -> str:
    default = flag.show_default if isinstance(flag.show_default, str) else None if flag.is_flag else flag.default
    default = f"{flag.envvar}, else {default}" if flag.envvar else default
    return (flag.help or "") + f" Default: {default}." * (default is not None)


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        arguments = [one for one in parameters if one.param_type_name == "argument"]
        words = [one.name.upper() + "..." * (one.nargs != 1) for one in arguments]
        usage = [word if one.required else f"[{word}]" for word, one in zip(words, arguments)]
        formatter.write_usage(ctx.command_path, " ".join([*usage, "[FLAGS]"]))
        formatter.write_paragraph()
        formatter.write_text(self.help or "")
        with formatter.section("Examples"):
            formatter.write("".join(f"  corpus {self.name} {rest}\n" for rest in EXAMPLES[str(self.name)]))
        if arguments:
            with formatter.section("Arguments"):
                formatter.write_dl([(word, one.help) for word, one in zip(words, arguments)])
        flags = [one for one in parameters if one not in arguments and not one.hidden]
        names = [", ".join([*one.opts, *one.secondary_opts]) + f" {_value(one)}" * (not one.is_flag) for one in flags]
        with formatter.section("Flags"):
            formatter.write_dl(list(zip(names, map(_meaning, flags))), col_max=26)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args[:1] == ["help"]:
            args = [*(word for word in args[1:2] if word != "help"), "--help"]
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write_usage(ctx.command_path, "COMMAND [FLAGS]")
        formatter.write_paragraph()
        formatter.write_text(self.help or "")
        commands: dict[str, Any] = dict(self.commands)
        for panel in dict.fromkeys(command.rich_help_panel for command in commands.values()):
            its = [
                (name, one.help.partition(". ")[0]) for name, one in commands.items() if one.rich_help_panel == panel
            ]
            with formatter.section(panel):
                formatter.write_dl([(f"{name:<8}", text.rstrip(".") + ".") for name, text in its])
        formatter.write_paragraph()
        formatter.write_text("`corpus COMMAND --help` has examples and flags. `corpus --version` shows the release.")
