"""Why a study may not set a flag."""

OURS = "fleettune sets it for each launch"
THE_MODEL = "the study's `model` names the model"
THE_REVISION = "`engine.revision` names the revision"
SECRET = "it would be recorded; name the engine's environment variable for it under `engine.secrets`"
UNSEEN = "flags in another file would go unchecked; list them under `engine.config`"
