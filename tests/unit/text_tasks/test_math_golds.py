"""Gold answers as MATH, Minerva, GSM8K, OlympiadBench and AIME write them."""

import random
from decimal import Decimal

import pytest

from litpolicy.tasks.rewards import math_answer

# On each line: a gold answer, boxed answers that are right, and boxed answers that are wrong.
BOXED = r"""
6 cm^2 :: 6 ;; 6\text{ cm}^2 ;; 6 \text{ square centimeters} ;; 6\,\mathrm{cm^2} :: 2 ;; 36 ;; 6 \text{ cm} ;; 6 m^2
864 \mbox{ inches}^2 :: 864 ;; 864 in^2 :: 2 ;; 864 ft^2
12 m³ :: 12 ;; 12 \text{ cubic meters} :: 3 ;; 12 m^2
9.8 m/s^2 :: 9.8 ;; 9.8 \mathrm{~m} / \mathrm{s}^{2} ;; 9.8 \frac{\text{m}}{\text{s}^2} :: 2 ;; 9.8 m/s
60 mph :: 60 ;; 60 \text{ miles per hour} :: 60 km/h
5kg :: 5 ;; 5 kg :: 5 g
5 m :: 5 ;; 5m ;; 5 \text{ meters} :: 5 cm
18 apples :: 18 ;; 18 \text{ red apples} ;; \text{18 apples} :: 19 ;; 18 \text{ or more} ;; 18 \text{ is not it}
\frac{270}7\text{ degrees} :: \frac{270}{7} ;; \frac{270}{7}^\circ :: 7 ;; 270
$45^{\circ}$ :: 45 ;; 45° ;; 45 degrees :: 45 rad ;; 54^\circ
25 °C :: 25 ;; 25^\circ\text{C} :: 25^\circ F
9\pi cm^2 :: 9\pi ;; 9 \pi \text{ cm}^2 :: 9 ;; 2
3 cm, 4 cm :: 3, 4 ;; 4\text{ cm}, 3\text{ cm} :: 4
2.5 million :: 2,500,000 ;; 2.5 \times 10^6 ;; 2.5 \text{ million} :: 2.5 ;; 2.5 \text{ billion}
52_8 :: 52 ;; 52_{8} :: 52_6 ;; 8
4:30 \text{ p.m.} :: 4:30 ;; \text{4:30 PM} :: 2:15 ;; 4:30 am ;; 30
2t :: 2 t ;; t + t :: 2 ;; 2h
a + b + c :: c + b + a :: a + b ;; a + b + d
\frac{1}{2}ab :: \frac{ab}{2} :: \frac{1}{2}
\frac{m}{M} :: m/M :: \frac{M}{m} ;; 1
6 :: 2(3) ;; 2 \cdot 3 ;; x = 6 ;; 6.0 ;; \textbf{6} :: 6x ;; 6t ;; x < 6 ;; \pm 6 ;; 5 \text{ or } 6 ;; 6i
x < 4 :: x<4 ;; 4 > x ;; (-\infty, 4) :: 4 ;; x \le 4 ;; x > 4 ;; y < 4 ;; x = 4 ;; (-\infty, 4]
x >= -2 :: x \geq -2 ;; [-2, \infty) ;; x ≥ −2 :: -2 ;; x > -2
-1 < x ≤ 3 :: (-1, 3] ;; 3 \ge x > -1 ;; x > -1 \text{ and } x \le 3 :: 3 ;; x \le 3 ;; [-1, 3]
x < 1 or x > 2 :: (-\infty, 1) \cup (2, \infty) ;; x > 2 \text{ or } x < 1 :: 2 ;; x > 2 ;; 1 < x < 2
x \neq 3 :: x \ne 3 :: 3 ;; x = 3
x \in [-2,7] :: [-2, 7] ;; -2 \le x \le 7 :: (-2, 7) ;; 7
(2,12) \cup (12,102) :: (2, 12) U (12, 102) :: (2, 102)
$(-\infty, 0) \cup\{1\}$. :: \{1\} \cup (-\infty, 0) :: (-\infty, 0) ;; 1
\left( 3, \frac{\pi}{2} \right) :: (3, \pi/2) :: (\pi/2, 3) ;; 3
(2,100) :: (2, 100) :: 2100
$3$ or $7$ :: 3, 7 ;; 7 \text{ or } 3 ;; x = 3 \text{ or } x = 7 ;; \{3, 7\} :: 7 ;; 3 ;; 3, 7, 8 ;; (3, 7)
x = 3 or x = 7 :: 3, 7 ;; x = 7, 3 ;; x = 7, x = 3 :: 7 ;; x = 7
2 and 5 :: 5, 2 :: 5
$69$,$84$ :: 84, 69 :: 84 ;; 6984
1,2,100 :: 100, 2, 1 :: 1, 2100
$(1,8,19), (2,7,13)$ :: (2,7,13), (1,8,19) :: (2,7,13) ;; (8,1,19), (2,7,13)
x = 1, y = 2 :: (1, 2) ;; y = 2, x = 1 ;; 1, 2 :: 2 ;; (2, 1) ;; x = 2, y = 1
(x, y) = (1, 2) :: (1, 2) :: (2, 1)
\frac{1 \pm \sqrt{5}}{2} :: \frac{1-\sqrt5}{2}, \frac{1+\sqrt5}{2} :: \frac{1+\sqrt{5}}{2}
±3 :: 3, -3 ;; \pm 3 :: 3
2.5e12 :: 2.5 \times 10^{12} ;; 25 \cdot 10^{11} ;; 2500000000000 ;; 2.5E+12 ;; 10^{13}/4 :: 12 ;; 2.5 ;; 2.5e11
3.83e35 :: 38.3 \times 10^{34} ;; 3.83 \times 10^{35} \text{ erg/s} :: 3.84 \times 10^{35}
6.02 x 10^23 :: 6.02e23 ;; 6.02 × 10²³ :: 23 ;; 10^{23}
1.6e-19 C :: 1.6 \times 10^-19 ;; \frac{16}{10^{20}} :: 0 ;; 1.7e-19 ;; \frac{17}{10^{20}} ;; -19
0.0000001 :: 10^{-7} ;; \frac{1}{10^7} :: \frac{1}{10^{8}} ;; 0 ;; \frac{1}{9999999}+10^{-9}
\frac{1}{2^{99}} :: 2^{-99} :: \frac{1}{2^{98}} ;; 0 ;; 0.0
\frac{1}{2004!} :: \frac{2005}{2005!} :: \frac{1}{2006!}
(1e-9, 2) :: (10^{-9}, 2) :: (2e-9, 2) ;; (0, 2)
e^{-50} :: \frac{1}{e^{50}} :: e^{-51}
\frac{1}{3} :: 0.333333 ;; 0.\overline{3} ;; 0.3333333333333333 :: 0.33 ;; 0.3333334
25% :: 25 ;; 25\% ;; 0.25 ;; \frac{1}{4} ;; 25 \text{ percent} :: 0.25\% ;; 2.5 ;; 2500
12.5\% :: 12.5 ;; 0.125 :: 12
0.25 :: 25\% ;; 1/4 ;; .25 :: 0.25\% ;; 25
\$32,\!348 :: 32348 ;; \$32{,}348 ;; 32,348 \text{ dollars} :: 348 ;; 32348 \text{ cents}
$18.90 :: 18.9 ;; \$18.90 :: 18
€5 :: 5 ;; 5 \text{ euros} :: \$5
1 000 000 :: 10^6 ;; 1\,000\,000 :: 0 ;; 1
11,\! 111,\! 100 :: 11111100 :: 100
025 :: 25 :: 250
1 1/2 :: 1.5 ;; 1\frac12 ;; \frac{3}{2} :: \frac{1}{2} ;; \frac{11}{2}
-137 \frac{1}{2} :: -137.5 :: -136.5
-1./3 :: -\frac13 :: 3
np.arcsin(10/13) :: \arcsin\frac{10}{13} :: \frac{10}{13}
2*sqrt(3) :: \sqrt{12} ;; 2√3 :: 3
x**2 + 1 :: 1 + x^2 :: 1 ;; 2x + 1
x_{0} \cos (\omega t)+$ $v \sin (\omega t) :: v\sin(\omega t) + x_0\cos(\omega t) :: v \sin (\omega t)
$f(x)=2 x$ :: f(x) = 2x ;; 2x :: 2
6 - 5i :: -5i + 6 ;; 6 - 5\mathrm{i} :: 6 ;; 1
\begin{pmatrix} -1/3 \\ 2 \end{pmatrix} :: \begin{pmatrix} -\frac13 \\ 2 \end{pmatrix} :: 2
3 + 4 = 7 :: 7 :: 4
\text{(C)} :: C ;; (C) ;; \textbf{(C)}\ 12 ;; \text{C} ;; c :: B ;; (C) \text{ or } (D) ;; C, D
\textbf{(B)}\ 12 :: B ;; 12 ;; B) 12 :: C ;; (C) 12 ;; (B) 13
\text{Evelyn} :: Evelyn ;; \textbf{evelyn} :: \text{Carla}
listen :: \text{Listen} :: silent
No solution. :: \text{no solution} :: 0 ;; \text{solution}
2 hours 30 minutes :: \text{2 hours 30 minutes} :: 30 ;; 2
less than 4 :: \text{less than 4} :: 4
She has 3 + 4 apples. So she has 7 apples in all. :: 7 :: 4
The roots are $\boxed{3}$ and $\boxed{7}$. :: 3, 7 :: 7
\frac{1}{2}at^2 :: \frac{a t^2}{2} :: \frac{1}{2}
ax + by = c :: by + ax = c :: c
Area = 6 cm2 :: 6 ;; 6 \text{ cm}^2 :: 2
\textbf{(073)} :: 73 :: 37
12th :: 12 ;; 12^{\text{th}} :: 2
Option B :: B :: A
Rs. 500 :: 500 :: 50
5 个 :: 5 :: 6
2024-01-05 :: \text{2024-01-05} :: 2018
3/4 or 75% :: 0.75 ;; \frac{3}{4} \text{ or } 0.75 :: 75 ;; 0.75 \text{ or } 0.5
It is x + 3 :: \text{it is x + 3} :: 3
Lisa earned $30 - $15 = $15 more than Tommy. :: 15 :: 30
It is $\boxed 2$ after 3 steps. :: 2 :: 3
"""


@pytest.mark.parametrize("line", BOXED.strip().splitlines(), ids=lambda line: line.split(" :: ")[0])
def test_a_gold_answer_matches_its_other_spellings_and_nothing_else(line):
    gold, right, wrong = line.split(" :: ")
    expected = dict.fromkeys(right.split(" ;; "), 1) | dict.fromkeys(wrong.split(" ;; "), 0)
    texts = [rf"So the answer is $\boxed{{{answer}}}$." for answer in expected]
    assert dict(zip(expected, math_answer(texts, answer=[gold] * len(texts)), strict=True)) == expected


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("The area comes to 6 cm^2.", "6", "2"),
        ("The area comes to 6 cm^2.", "6 square cm", "6 m^2"),
        ("Its mass is about 2.5e12 in all", "2.5e12", "12"),
        ("Its mass is 2.5 x 10^-12 kg.", "2.5e-12", "-12"),
        ("It holds when x < 4.", "x<4", "4"),
        ("The area is 9π.", r"9\pi", "9"),
        ("That makes 3/4 or 75% of it", "0.75", "0.25"),
        ("It could be 3 or 7.", "3, 7", "7"),
        (r"So $x = \boxed{3}$ or $x = \boxed{7}$.", "3, 7", "7"),
        ("They sold 2.5 million of them.", "2500000", "2.5"),
        ("He ran 1 1/2 miles, I think", "1.5", "0.5"),
        (r"They pay 1{,}200 for it", "1200", "200"),
        ("Of the 4 options, the answer is (B).", "B", "4"),
        ("After 3 rounds, the answer is **Evelyn**.", r"\text{Evelyn}", "3"),
    ],
)
def test_an_answer_without_one_box_is_read_whole_too(text, right, wrong):
    assert math_answer([text, text], answer=[right, wrong]) == [1, 0]


def test_numbers_of_any_size_are_equal_only_if_their_digits_are():
    rng = random.Random(0)
    for _ in range(40):
        digits, power = rng.randint(101, 998), rng.randint(-40, 40)
        gold = rng.choice([f"{digits / 100}e{power + 2}", f"{Decimal(digits).scaleb(power):f}"])
        form = rng.choice([r"{} \times 10^{{{}}}", "{}e{}", r"\frac{{{}}}{{10^{{-({})}}}}"])
        texts = [form.format(digits, power), form.format(digits + 1, power), form.format(digits, power - 1)]
        assert math_answer([rf"\boxed{{{text}}}" for text in texts], answer=[gold] * 3) == [1, 0, 0], (gold, texts)


def test_olympiadbenchs_final_answer_comes_before_its_worked_solution():
    row = {"final_answer": [["$2^{10}$"]] * 2, "solution": [["It is $2^{10}$. Equality holds at $3$."]] * 2}
    assert math_answer([r"\boxed{1024}", r"\boxed{3}"], **row) == [1, 0]


@pytest.mark.parametrize(
    "gold",
    ["The largest value is 3 and the smallest is 7.", "She sold 72 clips in the last 7 days.", r"\boxed{7", "proof"],
)
def test_a_gold_without_one_clear_result_gives_no_reward(gold):
    assert math_answer([r"\boxed{7}"], answer=[gold]) == [None]
