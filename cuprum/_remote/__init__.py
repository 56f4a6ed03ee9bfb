"""Stages that run through a ``Via``: on a remote machine, in a container, or as another user.

The *client* is the local program that gets us there, such as ssh. We have it start ``sh``, and send
that shell the script ``remote_side.sh``, which is called the *remote side*. It starts the user's
program, and stops that program's processes when we ask or when the connection is lost.

We send the remote side *frames* on the client's stdin, each an order or a piece of input. It sends
us *reports*, which are mixed in with the program's output. The top of the script lists both.
"""
