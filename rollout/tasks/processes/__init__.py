"""Plays groups in processes apart from the worker, so that a task can hurt only its own prompt.

    worker            pool.py chooses a process for each job, and handles.py starts and watches the processes
      reaper          zygote.py: runs no user code, and kills all that is left when the worker ends
        zygote        zygote.py: imports the task once, and forks
          process ... serve.py: plays groups or calls reward functions, through guarded_calls.py

The worker and each process exchange the messages of protocol.py over a socket, by way of channel.py.
A plain reward function is called in a second process, with the worker passing the messages on:

    worker                      group's process             borrowed process
    Pool.play      -- Play -->  LocalPlayer.play
    the engine  <- Generate --  Conversation.ask
    Pool._score   <-- Score --  an episode has ended
                   -- Score ----------------------------->  LocalPlayer.score
"""
