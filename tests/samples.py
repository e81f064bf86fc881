"""Model-written records in the benchmarks' layouts. Every label has the word LABEL in it."""

import json


def write_lines(path, records):
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")
    return path


def longmemeval(name="q1", kind="single-session-user", pet="ferret"):
    return {
        "question_id": name,
        "question_type": kind,
        "question": "Which pet did I adopt?",
        "answer": f"LABEL {pet}",
        "question_date": "2023/06/01 (Thu) 09:00",
        "answer_session_ids": ["answer_LABEL"],
        "haystack_session_ids": ["answer_LABEL", "other", "other"],
        "haystack_dates": [
            "2023/07/02 (Sun) 10:00",
            "2023/05/30 (Tue) 23:40",
            "2023/05/30 (Tue) 08:15",
        ],
        "haystack_sessions": [
            [{"role": "user", "content": f"I adopted a {pet}.", "has_answer": True}],
            [{"role": "assistant", "content": "<|endoftext|>"}, {"role": "user", "content": ""}],
            [{"role": "user", "content": "It is raining."}],
        ],
    }


def hotpot(number):
    return {
        "question": f"Who built tower {number}?",
        "answer": f"LABEL; {number}",
        "supporting_facts": [[f"Tower {number}", 0], [f"Tower {number}", 1]],
        "context": [
            [f"Tower {number}", ["It is tall.", " Ada built it."]],
            ["Mill", ["It burned."]],
        ],
    }


def clbench(name="t", system="Speak as a referee."):
    return {
        "messages": [
            {"role": "system", "content": system},
            {
                "role": "user",
                "content": "In Plim, a red stone is worth 3.\u2028What are two worth?",
            },
        ],
        "rubrics": ["LABEL It says 6.", "LABEL It is brief."],
        "metadata": {"task_id": name, "context_category": "Rules", "sub_category": "Games"},
    }


def own(name="e", place="Lima"):
    return {
        "id": name,
        "turns": [{"speaker": "Ada", "text": f"I live in {place}.", "time": "8 May"}, "Bees hum."],
        "questions": [
            {"question": "Where does Ada live?", "answer": [place, "LABEL"], "evidence": ["0"]},
            {"question": "What hums?", "answer": "LABEL bees", "category": "LABEL nature"},
        ],
    }
