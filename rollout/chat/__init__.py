"""Messages and tokens: chat templates, tool calls, and the record of one episode.

A chat template is a program that we cannot inspect. So wherever we need to know what it writes, we render a made-up
conversation with placeholders in it, and look at the text around them.
"""
