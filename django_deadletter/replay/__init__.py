"""What people do with dead letters. The admin and the command line both come through here."""
