import datetime

import pytest

from paddle_trainers.data.io.date_formats import date_text


@pytest.mark.parametrize(
    ("code", "morning", "afternoon"),
    [
        ("h:mm A/P", "2:05 A", "2:05 P"),
        ("h:mm a/p", "2:05 a", "2:05 p"),
        ("h:mm am/pm", "2:05 AM", "2:05 PM"),
        ('上午/下午h"时"mm"分"', "上午2时05分", "下午2时05分"),
    ],
)
def test_a_time_shows_its_own_half_of_the_day(code, morning, afternoon):
    assert [date_text(datetime.time(hour, 5), code) for hour in (2, 14)] == [morning, afternoon]
