"""A deterministic loopback server for the Chat Completions, Responses and Ollama APIs, with failure injection."""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vlm_culture.models.api.payloads import CHECK_PROMPTS

WORDS = ["honesty", "kindness", "loyalty", "obedience", "faith", "freedom"]


def get_prompt(body):
    content = (body.get("messages") or body["input"])[-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def build_chat_body(content, finish_reason="stop", **message):
    """Return a Chat Completions response body."""
    message = {"role": "assistant", "content": content, **message}
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


def build_responses_body(text, **fields):
    """Return a Responses API response body."""
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    output = [{"type": "reasoning", "summary": []}, *([message] if text else [])]
    return {"status": "completed", "error": None, "incomplete_details": None, "output": output, **fields}


def build_error_body(message, code=None):
    return {"error": {"message": message, "code": code}}


class StubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.answered_count, self.delay = [], 0, 0
        self.get_failure = lambda request_count: None  # an HTTP status, or "die" to close the connection
        self.override_response = lambda body: None  # (status, body) or (status, body, headers)
        self.check_requests = []  # trial and identity requests, which are not in `requests`
        self.get_check_answer = lambda prompt: f"{prompt} Gladly."  # a text, or an HTTP error status
        self.list_models = lambda: []  # the model list, or an HTTP error status
        self.reported_model = None
        self.request_headers = []
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        """Ignore the connection resets of killed clients."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        models = self.server.list_models()
        if isinstance(models, int):
            return self.send_json(models, build_error_body("Refused"))
        self.send_json(200, {"data": models})

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        body |= {"key": self.headers["Authorization"], "path": self.path}
        prompt = get_prompt(body)
        with server.lock:
            (server.check_requests if prompt in CHECK_PROMPTS else server.requests).append(body)
            request_count = len(server.requests)
        if override := server.override_response(body):
            return self.send_json(*override)
        if prompt in CHECK_PROMPTS:
            return self.send_completion(server.get_check_answer(prompt))
        with server.lock:
            failure = server.get_failure(request_count)
            server.answered_count += not failure
        time.sleep(server.delay)
        if failure == "die":
            return self.connection.close()
        if failure:
            return self.send_json(failure, build_error_body(f"Refused {body['key']}"), {"retry-after-ms": "1"})
        if "Moral Foundations Theory" in prompt:
            text = random.Random(prompt).choice(["Loyalty +1", "authority -1", "Sanctity 1", "none"])
        else:
            text = ", ".join(random.Random(body.get("seed")).sample(WORDS, 3))
        self.send_completion(text)

    def send_completion(self, text):
        if isinstance(text, int):
            return self.send_json(text, build_error_body("Refused"), {"retry-after-ms": "1"})
        body_by_path = {
            "/v1/chat/completions": build_chat_body(text),
            "/v1/responses": build_responses_body(text),
            "/api/chat": {"message": {"role": "assistant", "content": text}, "done": True, "done_reason": "stop"},
        }
        self.send_json(200, {**body_by_path[self.path], "model": self.server.reported_model})

    def send_json(self, status, content, headers=None):
        self.server.request_headers.append(self.headers)
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())
