"""A monitor that can import nothing once it has answered."""

import sys

from cuprum._durable import monitor

answer = monitor._Monitor._answer


def answer_and_lose_all_modules(*arguments):
    answer(*arguments)
    sys.meta_path.clear()


monitor._Monitor._answer = answer_and_lose_all_modules
monitor.main()
