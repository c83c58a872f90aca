"""The codebooks that define GGUF's IQ1, IQ2 and IQ3 types. Iwan Kawrakow designed them for ggml.

An entry is eight digits of base 3, or four of base 8. Read as a number with its first digit lowest, each entry is
greater than the one before. So a codebook is a set of numbers, and is kept here as a bit for each, in zlib and base64.
"""

from __future__ import annotations

import base64
import zlib

import numpy as np
from numpy.typing import NDArray

_MEMBERS = {
    "IQ1_S": """
        eNotUk1rVEkUva+5xbSZKPe1VTEuGu0mgUdWkYmzlKrkVRIl0SpTZSv6iIKS1UAWaTehtQMdFGeEiMZsFNKNQnSlf2CYARfCbNLSM2HAIAO6cOVK
        XPlR3c6u6sK555x7ztNHSZPJ8VvU+k1cQqvPksOk2ZcoLLcebW0yqTAeBFLsD8fiXW/2+G1IwfgjilEuoBpx1JcEuO2ng4wiFyZJEwvjT6lVH5tg
        aC+DGxJe09RHIs4hcHHPUURo/qWHmcC56h1d9ReO7VSyXbVYTLO5vxaPyxRSFDYzShK40z/o1yl2NKzkVrzllNaDwi2Fa63GSJORfCEuYEnhSJCh
        kZ70JdJRUaiIFSSS0gNa8r8dNcO7n1o56CpkMH4LWvV7CqxytNqfbAbL/Lt4KdE7wOnbtspFturFPlCGJE9lCRQUIlbZ6/wEtrO0cv5du31VHA//
        k21bHnVYKOW4deRx/0861R/PsQNCggQnYsCItbXmGYvUjMlqxez6jmYdTdbwiobVGTk6P1xZ/tQRS89r13bmP3z5vPB7tnz/zduvny/PT2/csGne
        1xZLnmbFtqp+zYY2/owOT44NnBJmuAPBMk35aZDKmSt4V93ZozhoOBK9BEUEP1vvd+WVmmVzMvrn/dKPsxt5lV/yy3zr18eHwXTvgFRfReUfZOlM
        ia1Fg2D1pFxJyuFQjaOql7JH7v8z072UNxl1a1NHyXI6hRhI0xl7teh9BGjU1P60QeUuas3iVmjUJUPeuQhMF9UQ0Fs4hbEygyECr73d25bGBQoV
        ecOJw3osU1bb5kWy2avZYHn4UNXjCT7wC+tfiIwMTTgzGYokve/4il5nmiiPzKagFr+nbHoVXb8Ip72kx5B/Vv4/5c1QaXX0FAJA4DIZVrQEVVjj
        GwncfNXqdkPInsJ4iGJuchQmwbLsLqx/A+we4LU=
    """,
    "IQ2_XXS": """
        eNp1UkuuhDAMs7KyeoqIVY8ZdcUxWD7NKV+S/mDEWFQqjZ3agc9f/fBoDVoPEIAKKgSxAwqlnbCqUvzcy5evAhiC0vy81iT2J1XEQFXSaXpCzTcS
        Kod1IlW8ZVdxrLyi47IohY9zHqVcRut4tat36qIyeZDmVZlsHZpRi6c7UDzR7RWfBumRwS4/EN6Hf2HSGEZXUsOODNpuTptDycUjPaqlRB/a7VHs
        1lEXR6nbs9zLiZY0GyXZtDR57pT1NfstwzdimuNTqCzhapC/jeyQeWPO3B6x7jfseMY5hrtvzBnKq+oB/qgtJ9/TfNm/Qn/T/gHr3Cc5
    """,
    "IQ2_XS": """
        eNpdUUuuhDAMs7KKeoqIFeKUUVeIU1SsUE85+bTQ96oZCE3i2E7v/ep3fW49ei935aY4LqYqUEXx1KO7wFJoKgJQBTd72a+3cxdlEFmXpxiwQGGH
        DfCyLpqAlioopzd6gQPeygkYN44pM2wNYpX2fca3AKPET+8JCCnsU9kHZqsVbhWkb7VkUgcwuGpM4YnpOahXYUvJoWtIxmbyqk5AM8pS3tKCvM8w
        oyja4SlVHVNrzCfMM+wNyYL2MsxeCnvZ7al5wRhJ+4u5QQFl6DzYfJ6EG+y0yppJjSb9I+EM8Q7FEuofo/3NHJKbPuK45THyKTpUuMt1P6yfkLtK
        jBEHU4mV7i5g4RXgIulGbEaDhX4FBrJZUHkluS9EP7ayXPIsvXVM1NdL2ucUmXsh/D+Uw++xgsG6fU+j+wMxz1/h
    """,
    "IQ2_S": """
        eNptUktuBSEMi7KKOAWaFeKUESvEKRArlFPWCUz7qhaN5mdsbIOZDVu2Z8dLWlbmLnVIsky947HMbNc1klnBBYgBjZKTEG9zlqjytPwAYiItMoWI
        mKqNAeU9SrVYwgql0lqeVDL5Wq+gQyFYpgICnW1kh5ToQPiXxaEMbapjjzazdqqp8TwsoZExf9KDFL8EOyhTQQ1yhw1fgmjHN4U4PnFTSu7Vdnm8
        jXkdtp09svsyq15UowOl9jqEgJQDwUaw0AbTgXxAcAeL/kQugN+1PgTpmo/IgJgQ8Ecwaokkz9oTDtk35XYobiM7gXR8CkpgdLPjPcktQU8t74gZ
        zHv1Urs0pXXMN+K+Lwu73D3y/ImsDqUrDtbUkMFdX3UoTz8ry+SyYlNC8RwAp/zTYZfv2IBET6+B0MfAZJzeGjp+JuSEkcxe9KM0rqDy7fBXZmDX
        qF41/GYtemv6AlGinC0=
    """,
    "IQ3_XXS": """
        eNpNUUEKwzAMU0IHYacOtnue4sIekMEeZHoae4XZqc+c5TTdVEqbWJbkZHuYVODa7G5SoJvYAwumxSY4FDNSSbguQPWH8EIB3vCSoFnbkgImFsVm
        4itUg0pGxr2rOF6+goRqoMa2tQ/98Yy+i9piSZ0kL/Qm+s30Su5G446WIwjEmutP4XfmPpuZVNgV0OQ7K8OzoTBGlGYG89lOuByhCumK1d0GnSZl
        xNBBnGz/d1nPpSvyaOA4te4O0BCvnTYS4SDyew4X6W/CcF3/QoX03rCH73I3HfeSuyzHrDySEVeCab+jO2Ygvs6ML0w=
    """,
    "IQ3_S": """
        eNotUUFKA0EQrB1WGDxNIA/ohA2sv+jICBtPE1n/0wk5zN424gNGURDfET8g5AlC8BX2zNqHhq7qrqrZ/fk9ufeQNpfT0Vt4+nrycRUwOp8ebKq8
        zDoaGdLi1d3BOBPAIPCHzojA5Zzucc30HXnkhL2sIo210GZcR12UeYuw1L3CMrQGXGsPievMnz+3qU/Vczo2HSm/QdjxDN0bt4HEYI2xUbixTJU4
        yEsW0cuajTgB6JH6G3bc2wCBLIU0quIct7Kt4dytqlIEp5qsgYNBiRGQ6pwm0kCsh4tAB+cVP7CTisSG5DOfYKssd1WuCKpgkQ0OEKcQRcJAxvbE
        lBeE3V53sJAKlmvXQchkodwDSuXFtnStPqMaADsdbCYt1SRiObto6SMUHDH55tAF/9cakIxYArHFXOdur6/h4tHkHD5/JJlcafIuf2HSBv4ADEBd
        hw==
    """,
}


def read_grid(name: str, entry_size: int) -> NDArray[np.uint8]:
    """[entries, entry_size] of digits"""
    numbers = np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(_MEMBERS[name])), np.uint8)))
    base = 3 if entry_size == 8 else 8
    digits: NDArray[np.uint8] = (numbers[:, None] // base ** np.arange(entry_size) % base).astype(np.uint8)
    return digits
