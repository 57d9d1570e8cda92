# An image for ModelArts training jobs on Ascend NPUs. docs/image.md says how to build it, and what is untested.
ARG BASE_IMAGE=ascendai/cann:9.0.0-910b-ubuntu22.04-py3.11
ARG PLATFORM=linux/arm64
FROM --platform=${PLATFORM} ${BASE_IMAGE}

# As an argument, the index serves the build and is not left in a job's environment.
ARG PIP_INDEX_URL
USER root
COPY . /tmp/mindtrain
RUN bash /tmp/mindtrain/container/setup.sh && rm -rf /tmp/mindtrain

# A boot command reads no profile, so all that it needs is set here. The host mounts the driver as the job starts.
ENV PATH=/home/ma-user/venv/bin:${PATH}
ENV LD_LIBRARY_PATH=/usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64/common:/usr/local/Ascend/driver/lib64/driver${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}}
ENV PYTHONUNBUFFERED=1

# Naming a group here would drop the user's other group, which opens the NPUs.
USER ma-user
WORKDIR /home/ma-user
