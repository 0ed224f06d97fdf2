"""The public `Ring`: writers and readers in any processes, around one file in memory."""
