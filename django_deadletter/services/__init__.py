"""
The rules for what people do: replay, dismiss, settle, edit, pause, erase and casework.

The admin, the commands and `console` all call these services. Most have a preview, which only
reads, and a confirmation. A confirmation checks the permission (`roles`) and the reason
(`auditing`), checks the rows again under a lock (`verdicts`), and writes its audit entry in the
same transaction as the change.
"""
