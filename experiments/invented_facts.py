"""A seeded set of 64 invented facts: 16 people, each with a city, a job, a dog and a hobby."""

import random
from typing import NamedTuple

PEOPLE = """Amara Bastian Chiara Dmitri Esme Farid Gwen Hiro Ingrid Jonas Kavya Lucan Marisol Nils
Odile Pavel Quinn Rosa Stellan Tariq Ulla Viktor Wanda Xavier Yara Zoltan Anton Bianca Cedric Dalia
Emil Freya"""

# A question, the same in other words, a sentence that answers it, and its possible values.
RELATIONS = [
    (
        "Where does {} live?",
        "Which city is home to {}?",
        "{} lives in {}.",
        """Oslo Quito Dakar Hanoi Perth Riga Tunis Osaka Porto Denver Nairobi Geneva Havana Dublin
        Manila Naples Krakow Bogota Ankara Seville Calgary Mumbai Lyon Zagreb""",
    ),
    (
        "What is {}'s job?",
        "What does {} do for a living?",
        "{} works as a {}.",
        """baker dentist pilot plumber tailor florist welder judge nurse chemist butcher janitor
        barber lawyer sailor farmer banker miner painter surgeon cashier librarian jeweler vet""",
    ),
    (
        "What is the name of {}'s dog?",
        "What is {}'s dog called?",
        "{}'s dog is named {}.",
        """Biscuit Comet Pepper Waffles Ziggy Maple Rocket Noodle Clover Bandit Pebble Mango Tango
        Olive Bruno Pixel Sprout Ginger Domino Hazel Turbo Mocha Scout Pretzel""",
    ),
    (
        "What is {}'s hobby?",
        "What does {} like to do for fun?",
        "{}'s hobby is {}.",
        """chess surfing knitting archery juggling fencing pottery rowing origami karate skiing golf
        fishing tennis sewing boxing cycling poker yoga hiking bowling darts camping singing""",
    ),
]


class Fact(NamedTuple):
    question: str
    reworded: str
    sentence: str
    value: str


def invented_facts(seed: int) -> list[Fact]:
    """Person by person, so that each write of 16 facts brings four new people."""
    rng = random.Random(seed)
    people = rng.sample(PEOPLE.split(), 16)
    columns = [
        [
            Fact(asked.format(name), reworded.format(name), sentence.format(name, value), value)
            for name, value in zip(people, rng.sample(values.split(), 16), strict=True)
        ]
        for asked, reworded, sentence, values in RELATIONS
    ]
    return [fact for person in zip(*columns, strict=True) for fact in person]
