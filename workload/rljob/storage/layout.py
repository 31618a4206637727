"""The names of the files and folders in a run folder. docs/storage.md describes their contents."""

RECORD_FILE = "run.json"
STATUS_FILE = "status.json"
METRICS_FILE = "metrics.jsonl"
EVALUATIONS_FILE = "evaluations.jsonl"
SUSPECTS_FILE = "suspects.jsonl"
STALL_FILE = "stall.txt"
SWEEP_FILE = "sweep.json"
LOCK_FILE = ".lock"
# Marks a folder that `rljob download` has filled.
DOWNLOAD_MARKER_FILE = ".download.json"

ATTEMPTS_FOLDER = "attempts"
CHECKPOINTS_FOLDER = "checkpoints"
DAMAGED_FOLDER = "damaged"
EXPORT_FOLDER = "export"
# Holds the conversations that an sft job has copied from another run's episodes.
IMITATED_FOLDER = "imitated"
# Holds a copy of the sft checkpoint that is the KL reference, unless that is the run's origin.
REFERENCE_FOLDER = "reference"
SUSPECTS_FOLDER = "suspects"
VIDEOS_FOLDER = "videos"
# Holds the files that an entrypoint writes itself.
ENTRYPOINT_FOLDER = "program"

# Files inside a checkpoint's folder.
MANIFEST_FILE = "manifest.json"
CODE_ARCHIVE = "code.tar.gz"
# Only of an sft run: the hashes of its training prompts, as little-endian 64-bit integers.
TRAINED_PROMPTS_FILE = "trained-prompts.bin"
