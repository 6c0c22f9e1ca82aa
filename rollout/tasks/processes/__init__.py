"""Runs the user's task in processes of its own, so that it can hurt only its own prompt.

    worker          pool.py decides which process takes an episode, and remote.py plays it there
      reaper        zygote.py: runs no user code, and kills all that is left when the worker ends
        zygote      zygote.py: imports the task once, and forks
          host ...  host.py: makes the calls. process.py is the worker's handle on one

Each message is a line of JSON on a socket.
"""
