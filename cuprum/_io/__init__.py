"""Bytes on the caller's side: input, subscriptions to output, framing and sinks."""
