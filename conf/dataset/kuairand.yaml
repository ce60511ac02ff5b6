# @package _global_
# KuaiRand-Pure, a video feed by Chongming Gao and others (CC BY-SA 4.0). See docs/ranking.md.
defaults:
  - override /model: deepfm

dataset:
  name: kuairand
  path: null # the log to train on
  test_path: null # a later one
  labels: [is_click, long_view, is_like, play_time_ms]
  group: user_id
  time: time_ms
  time_features: [hour] # a week or two of rows says little of weekdays
  valid_fraction: 0.05
  test_fraction: 0.05
  min_count: 30 # a rare user's own row would be memorised, and the rates tell more

  side_tables:
    users: {path: null, key: user_id}
    videos: {path: null, key: video_id}

  # The published log has further outcomes, such as is_follow, which must not be features.
  ignore_others: true
  categorical:
    [user_id, video_id, tab, author_id, tag, video_type, upload_type, music_type,
     user_active_degree, is_live_streamer, is_video_author]
  dense: [duration_ms, follow_user_num, fans_user_num, friend_user_num, register_days]

  histories:
    watched: {of: video_id, by: user_id, length: 50}
  rates:
    user: {by: user_id}
    video: {by: video_id}
    video_tab: {by: [video_id, tab]}
    author: {by: author_id}
    tag: {by: tag}
    user_tab: {by: [user_id, tab]}

tasks:
  is_click: {weight: 3}
  play_time_ms: {kind: log_regression, weight: 0.3}
optimizer:
  lr: 0.05
  weight_decay: 0.0003
  dense_weight_decay: 0.3
trainer:
  batch_size: 512
  select_by: mean
