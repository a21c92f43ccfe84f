"""`inductor-rocm cache`: inspect, tidy and move tuning results, without importing torch."""

from __future__ import annotations

import argparse
import functools
import json
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from inductor_rocm.cache import render, transfer, upkeep
from inductor_rocm.cache.entry import Status
from inductor_rocm.cache.selection import Selection, Software, find_id
from inductor_rocm.cache.store import Store
from inductor_rocm.cli import arguments
from inductor_rocm.errors import CacheWarning
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.support.quantities import unquoted
from inductor_rocm.support.tables import format_bytes, format_table

_Action = Callable[[Store, argparse.Namespace], int]

_ADVICE = {
    "corrupt": "`inductor-rocm cache prune` deletes corrupt entries.",
    "newer": "Upgrade inductor-rocm to use the newer entries.",
    "unreadable": "Check the owner and permissions of the unreadable entries.",
}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    about = "inspect, tidy and move tuning results"
    parser = commands.add_parser(
        "cache", help=about, description=about, epilog="INDUCTOR_ROCM_CACHE_DIR moves the cache."
    )
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, action: _Action, about: str) -> argparse.ArgumentParser:
        sub = actions.add_parser(name, help=about, description=about)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.set_defaults(run=functools.partial(_run, action))
        return sub

    add("path", _path, "print the cache's directory")
    _add_filters(add("list", _list, "list entries, newest first"))
    sub = add("show", _show, "show every candidate's time, or why it lost")
    sub.add_argument("id", type=unquoted, help="an entry's id, or enough of its start to be unique")
    add("stats", _stats, "count entries by status, arch and software")
    sub = add("verify", _verify, "check every entry, or an export, and change nothing")
    sub.add_argument("file", nargs="?", help="an export to check instead of the cache")
    sub = add("prune", _prune, "delete corrupt entries, leftovers, and what the filters match")
    sub.add_argument("--dry-run", action="store_true", help="only say what would be deleted")
    _add_filters(sub)
    sub = add("clear", _clear, "delete every entry, and what is known of the BLAS libraries")
    sub.add_argument("--all", action="store_true", help="also delete a later release's entries")
    sub = add("export", _export, "write entries to one file")
    sub.add_argument("file", help="where to write, or - for standard output")
    sub.add_argument("--force", action="store_true", help="replace the file, whatever it holds")
    _add_filters(sub)
    sub = add("import", _import, "merge an export, keeping the better entry for each problem")
    sub.add_argument("file", help="an export, or - for standard input")


def _add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters", "An entry must pass every filter that is given.")
    group.add_argument("--arch", action="append", help="a target or a card; may be repeated")
    statuses = [status.value for status in Status]
    group.add_argument(
        "--status", action="append", type=arguments.word, choices=statuses, help="may be repeated"
    )
    group.add_argument(
        "--older-than", type=arguments.age, metavar="AGE", help="such as 90m, 12h, 30d or 8w"
    )
    group.add_argument(
        "--stale", action="store_true", help="tuned with another torch or Triton than this one"
    )


def _selection(args: argparse.Namespace) -> Selection:
    return Selection(
        archs=frozenset(map(_arch, args.arch or ())),
        statuses=frozenset(map(Status, args.status or ())),
        created_before=None if args.older_than is None else time.time() - args.older_than,
        stale_for=Software.installed() if args.stale else None,
    )


def _arch(name: str) -> str:
    """A target is taken as given, since an import may bring one that this release does not know."""
    text = unquoted(name)
    is_target = re.fullmatch(r"(?i)(gfx\d{2,3}[\da-f]|sm_?\d+a?)(:.*)?", text)
    return text if is_target else find_target(name).arch


def _run(action: _Action, args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("always", CacheWarning)
        warnings.showwarning = _show_warning
        return action(Store(), args)


def _show_warning(message: Warning | str, *source: object, **more: object) -> None:
    print(f"inductor-rocm: warning: {message}", file=sys.stderr)


def _path(store: Store, args: argparse.Namespace) -> int:
    return _report(args, {"path": str(store.directory)}, str(store.directory))


def _list(store: Store, args: argparse.Namespace) -> int:
    selection = _selection(args)
    summarise = render.summary_as_dict if args.json else render.summary_as_row
    # Only summaries are kept: holding every trial would keep the garbage collector busy.
    dated = sorted(
        (-entry.created, entry_id, summarise(entry_id, entry))
        for entry_id, entry in store.entries()
        if selection.matches(entry)
    )
    rows: list[Any] = [summary for _, _, summary in dated]
    if args.json:
        print(json.dumps(rows))
    elif rows:
        print(format_table(render.LIST_HEADER, rows))
    else:
        print(f"No {'matching ' if selection else ''}entries in {store.directory}.")
    return 0


def _show(store: Store, args: argparse.Namespace) -> int:
    entry = store.load(find_id(store, args.id))
    if entry is None:  # a warning has said why
        return 1
    return _report(args, render.entry_as_dict(entry), render.format_entry(entry))


def _stats(store: Store, args: argparse.Namespace) -> int:
    found = upkeep.survey(store)
    unusable = Counter(entry.state for entry in found.unusable)
    data = {"path": str(store.directory), **vars(found), "unusable": unusable}
    return _report(args, data, f"{store.directory}\n{_format_survey(found)}")


def _verify(store: Store, args: argparse.Namespace) -> int:
    if args.file is None:
        found = upkeep.survey(store)
        sound, unusable = found.entries, found.unusable
    else:
        sound, unusable = len(transfer.read_export(args.file)), []
    lines = [f"{entry.path}: {entry.state}: {entry.cause}" for entry in unusable]
    lines.append(f"Checked {_entries(sound + len(unusable))}: {sound} sound.")
    states = {entry.state for entry in unusable}
    lines += [advice for state, advice in _ADVICE.items() if state in states]
    _report(args, {"sound": sound, "unusable": list(map(asdict, unusable))}, "\n".join(lines))
    return 1 if states - {"newer"} else 0


def _prune(store: Store, args: argparse.Namespace) -> int:
    removal = upkeep.prune(store, _selection(args), dry_run=args.dry_run)
    text = _format_removal(removal, "Would delete" if args.dry_run else "Deleted")
    if args.dry_run:
        text = "\n".join([*(entry_id[: render.SHORT_ID] for entry_id in removal.entries), text])
    return _report(args, {**asdict(removal), "dry_run": args.dry_run}, text)


def _clear(store: Store, args: argparse.Namespace) -> int:
    removal = upkeep.clear(store, newer_too=args.all)
    return _report(args, asdict(removal), _format_removal(removal, "Deleted"))


def _export(store: Store, args: argparse.Namespace) -> int:
    selection = _selection(args)
    entries = transfer.distinct(entry for _, entry in store.entries() if selection.matches(entry))
    transfer.write_export(entries, args.file, force=args.force)
    if transfer.is_standard_output(args.file):
        return 0
    text = f"Exported {_entries(len(entries))} to {args.file}."
    return _report(args, {"file": args.file, "entries": len(entries)}, text)


def _import(store: Store, args: argparse.Namespace) -> int:
    entries = transfer.read_export(args.file)
    merge = transfer.merge(store, entries)
    text = (
        f"Read {_entries(len(entries))}: {merge.added} added, {merge.improved} improved on the "
        f"cache's, {merge.kept} no better than the cache's."
    )
    return _report(args, asdict(merge), text + _newer_kept(merge.newer_kept))


def _report(args: argparse.Namespace, data: object, text: str) -> int:
    print(json.dumps(data, indent=2) if args.json else text)
    return 0


def _format_survey(found: upkeep.Survey) -> str:
    lines = [f"{_entries(found.entries)}, {format_bytes(found.bytes)}"]
    if found.oldest is not None and found.newest is not None:
        lines[0] += (
            f", from {render.format_date(found.oldest)} to {render.format_date(found.newest)}"
        )
        lines.append(f"A template beats the library in {found.template_wins}.")
    if found.set_aside:
        lines.append(f"Set aside as corrupt: {found.set_aside}.")
    groups = {
        "status": found.by_status,
        "arch": found.by_arch,
        "software": found.by_software,
        "unusable": Counter(str(entry.state) for entry in found.unusable),
    }
    for name, counts in groups.items():
        if counts:
            lines += ["", format_table((name, "entries"), counts.most_common())]
    return "\n".join(lines)


def _format_removal(removal: upkeep.Removal, verb: str) -> str:
    leftovers = f"{removal.leftovers} leftover file{'' if removal.leftovers == 1 else 's'}"
    text = f"{verb} {_entries(len(removal.entries))} and {leftovers}"
    return f"{text} ({format_bytes(removal.bytes)}).{_newer_kept(removal.newer_kept)}"


def _newer_kept(count: int) -> str:
    return f" Left {_entries(count)} from a later release intact." if count else ""


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"
