"""Runs in a guest. It answers every path with a page or a script that asks to be cached."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = b"<h1>guest</h1><script>document.title = 'guest script ran'</script>"
SCRIPT = b"self.guestScriptRan = true"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_script = self.path.endswith(".js")
        self.send_response(200)
        self.send_header("Content-Type", "text/javascript" if is_script else "text/html")
        self.send_header("Content-Length", str(len(SCRIPT if is_script else PAGE)))
        self.send_header("Cache-Control", "public, max-age=31536000, immutable")
        self.send_header("Access-Control-Allow-Origin", "*")
        self.send_header("Service-Worker-Allowed", "/")
        self.end_headers()
        self.wfile.write(SCRIPT if is_script else PAGE)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
    print("ready", flush=True)
    server.serve_forever()
