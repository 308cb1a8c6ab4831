"""A stand-in for a model server. POST {"text": "..."} to /predict."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEIGHTS = {"good": 1, "great": 2, "bad": -1, "awful": -2}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"score": sum(WEIGHTS.get(word, 0) for word in text.lower().split())}).encode())


ThreadingHTTPServer((os.environ["MUSTER_HEAD_IP"], int(os.environ["PORT"])), Handler).serve_forever()
