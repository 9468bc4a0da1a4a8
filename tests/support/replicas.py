"""Real replicas in threads, in place of Ray's processes."""

import threading
from queue import SimpleQueue

from diffulex.parallel.data.replica import Replica
from diffulex.parallel.process import Failure


class Mailbox:
    """A replica's outbox, whose mail goes straight to the driver."""

    def __init__(self, mail, index):
        self.put = lambda message: mail.put((index, message))

    def empty(self):
        return True


class ThreadLink:
    def __init__(self, config):
        self.mail = SimpleQueue()
        self.inboxes = [SimpleQueue() for _ in range(config.options.data_parallel_size)]
        self.threads = [threading.Thread(None, self.run, str(i), (i,), daemon=True) for i in range(len(self.inboxes))]
        for thread in self.threads:
            thread.start()

    def run(self, index):
        try:
            Replica(self.inboxes[index], Mailbox(self.mail, index)).run()
        except BaseException as error:
            self.mail.put((index, Failure.of(error)))

    def send(self, index, message):
        self.inboxes[index].put(message)

    def kill(self, index):
        self.send(index, b"not a pickle")
        self.threads[index].join()

    def close(self):
        for index in range(len(self.inboxes)):
            self.kill(index)
