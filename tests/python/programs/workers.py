"""Threads that run a program's lines at once, wherever their order cannot matter."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor


class Workers:
    """A task waits for earlier ones that change what it uses, or use what it changes.

    That orders only the recording. What a task leaves pending stays on its thread's tape.
    """

    def __init__(self):
        self._threads = defaultdict(lambda: ThreadPoolExecutor(1))
        self._users, self._changers = defaultdict(list), defaultdict(list)
        self._tasks = []

    def submit(self, thread, action, uses, changes):
        earlier = [task for name in uses for task in self._changers[name]]
        earlier += [task for name in changes for task in self._users[name] + self._changers[name]]

        def run():
            for task in earlier:
                task.result()
            action()

        self._tasks.append(task := self._threads[thread].submit(run))
        for name in uses:
            self._users[name].append(task)
        for name in changes:
            self._changers[name].append(task)

    def retire(self, thread):
        """End the thread, whatever it has left pending. Its next task gets a new one."""
        if thread in self._threads:
            self._threads.pop(thread).shutdown()

    def finish(self):
        """Raise the first exception of any task."""
        for thread in list(self._threads):
            self.retire(thread)
        for task in self._tasks:
            task.result()
