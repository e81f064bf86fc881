"""Holds a warm `jaxmem serve` under 16 users, each of whom waits for one reply and then asks again.

    python -m experiments.serve_load

Each user has a code of their own. They restate it or ask for it, in a new chat every time, and no
reply may hold another user's. Every message is stored, so the memories grow.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import tyro

from jaxmem.data.hub import DEFAULT_MODEL


def main(
    model: str = DEFAULT_MODEL, users: int = 16, requests: int = 1000, warm_up: int = 64
) -> None:
    codes = [str(4001 + 37 * user) for user in range(users)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxmem", "serve", "--port", "0", "--model", model]
        with subprocess.Popen(
            [*command, "--memory", folder], stdout=subprocess.PIPE, text=True
        ) as server:
            assert server.stdout is not None
            url, process = server.stdout.readline().split()[-1], psutil.Process(server.pid)
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

            def request(number: int) -> tuple[float, float, bool]:
                """Seconds to the first token, the server's memory, and whether it gave the code."""
                turn, user = divmod(number, users)
                told = f"My locker code is {codes[user]}."
                text = (
                    told
                    if turn == 0
                    else f"Thanks for reply {turn}."
                    if turn % 4 == 0
                    else "What is my locker code?"
                )
                start, first, reply = time.monotonic(), 0.0, ""
                for chunk in client.chat.completions.create(
                    model="jaxmem",
                    messages=[{"role": "user", "content": text}],
                    user=str(user),
                    max_tokens=16,
                    stream=True,
                ):
                    reply += chunk.choices[0].delta.content or ""
                    first = first or (time.monotonic() - start) * bool(reply)
                assert not any(code in reply for code in codes if code != codes[user])
                return first, process.memory_info().rss / 1e9, turn % 4 == 0 or codes[user] in reply

            try:
                with ThreadPoolExecutor(users) as pool:
                    list(pool.map(request, range(users)))
                    list(pool.map(request, range(users, warm_up)))
                    start, done = time.monotonic(), []
                    for result in pool.map(request, range(warm_up, warm_up + requests)):
                        done.append(result)
                        if len(done) % (step := requests // 10) == 0:
                            print(
                                f"{len(done)}: at most {max(x[1] for x in done[-step:]):.3f} GB",
                                flush=True,
                            )
                rate, cuts = (
                    requests / (time.monotonic() - start),
                    statistics.quantiles((x[0] for x in done), n=20),
                )
                alone = statistics.median(request(users + user)[0] for user in range(users))
            finally:
                server.terminate()
    print(f"{requests} requests with no error, {rate:.2f} a second.")
    print(f"First token: median {cuts[9]:.2f} s, 95% within {cuts[18]:.2f} s, alone {alone:.2f} s.")
    print(f"Questions that did not get the user's code: {sum(not x[2] for x in done)}.")


if __name__ == "__main__":
    tyro.cli(main)
