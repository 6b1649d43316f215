"""A mock of the Dataflow API's REST calls. What a submitted job does is up to the test."""

import json
import threading
from urllib.parse import parse_qs, urlsplit

from tests.cloud.servers import JsonHandler, Server


class Dataflow:
    def __init__(self):
        self.jobs, self.errors = {}, {}
        self.work = lambda job: None
        self.refusal = None
        self.is_followed = threading.Event()
        self.server = Server(type("Handler", (Handler,), {"api": self}))

    def add(self, job, state):
        job = {**job, "id": f"job-{len(self.jobs)}", "currentState": f"JOB_STATE_{state}"}
        self.jobs[job["id"]] = job
        return job

    def end(self, job, state, *errors):
        self.errors[job["id"]] = errors
        job["currentState"] = f"JOB_STATE_{state}"

    def active(self):
        states = "JOB_STATE_QUEUED", "JOB_STATE_RUNNING"
        return [job for job in self.jobs.values() if job["currentState"] in states]


class Handler(JsonHandler):
    def do_POST(self):
        job = json.loads(self.body())
        if self.api.refusal:
            return self.answer(403, {"error": {"code": 403, "message": self.api.refusal}})
        if namesakes := [other for other in self.api.active() if other["name"] == job["name"]]:
            return self.answer(200, namesakes[0])
        job = self.api.add(job, "RUNNING")
        self.answer(200, job)
        return threading.Thread(target=self.api.work, args=[job], daemon=True).start()

    def do_GET(self):
        url = urlsplit(self.path)
        assert url.path.startswith("/v1b3/projects/acme/locations/europe-west1/jobs")
        match url.path.split("/")[7:]:
            case []:
                assert parse_qs(url.query)["filter"] in (["ACTIVE"], ["3"])
                self.answer(200, {"jobs": self.api.active()})
            case [id] if id in self.api.jobs:
                self.answer(200, self.api.jobs[id])
                self.api.is_followed.set()
            case [id, "messages"]:
                messages = [{"messageText": text} for text in self.api.errors[id]]
                self.answer(200, {"jobMessages": messages})
            case _:
                self.answer(404)
