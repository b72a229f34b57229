"""
The console's actions. Each parses a request, calls a service and renders the answer.

To add one, copy `casework.NoteAction`, or `dismiss.ReopenAction` if it takes many dead letters:

1. Write the service in `services/`. It checks a permission from `services/roles.py` and writes an
   audit entry, with an `AuditEvent.Action`, in the same transaction as its change.
2. Subclass `LetterAction`, or another `ConsoleAction`, here. Its template is the form.
3. Name the class in `console_actions` of its page in `admin/pages/`. That gives it its URL.
4. Put a button in that page's template, under `{% if may.<name> %}`.
"""
